//! Signals over made-up `/proc` and cgroup trees.

use std::{fs, path::Path, sync::Arc, time::Duration};

use super::{Files, ResourceReader};
use crate::{
    config::Source,
    discovery::{Locator, ServiceScope, SocketTables},
    engine::{Engine, Observation},
    procfs::Roots,
};

const STEP: Duration = Duration::from_millis(100);

struct Fake {
    root: tempfile::TempDir,
    roots: Roots,
    reader: ResourceReader,
    engine: Engine,
    now: Duration,
}

impl Fake {
    fn new(keys: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let text = format!("[[service]]\nname = \"a\"\nports = [1]\nsignals.queue = false\n{keys}");
        let roots = Roots { proc: root.path().join("proc"), cgroup: root.path().join("cgroup") };
        let service = Source::default().parse(&text).unwrap().services.remove(0);
        let engine = Engine::new(Arc::new(service), STEP);
        Self { root, roots, reader: ResourceReader::default(), engine, now: Duration::ZERO }
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// One CPU's user, idle and iowait ticks.
    fn stat(&self, [user, idle, iowait]: [u64; 3]) {
        self.write(
            "proc/stat",
            &format!("cpu  0 0 0 0 0 0 0 0\ncpu0 {user} 0 0 {idle} {iowait} 0 0 999\nintr 1\n"),
        );
    }

    /// Takes `count` steps, each after `advance`, and returns the last `cpu` and `memory-stall` values.
    fn run(&mut self, count: u64, advance: impl Fn(&Self, u64)) -> [Result<f64, String>; 2] {
        for _ in 0..count {
            self.now += STEP;
            advance(self, self.now.as_millis() as u64 / 100);
            let (service, tables) = (self.engine.service(), &mut SocketTables::default());
            let scope = match service.cgroup {
                Some(_) => Locator::default().locate(self.now, service, &self.roots, tables),
                None => Ok(ServiceScope::default()),
            };
            let resources =
                self.reader.read(self.now, service, &scope, &mut Files::under(&self.roots));
            self.engine.step(
                self.now,
                &Observation { resources: Some(resources), ..Observation::default() },
            );
        }
        let signals = self.engine.summary(self.now).signals;
        [0, 1].map(|index| match &signals[index].1 {
            Ok(value) => Ok((value * 100.0).round() / 100.0),
            Err(why) => Err(why.to_string()),
        })
    }
}

#[test]
fn iowait_is_idle() {
    assert_eq!(Fake::new("").run(5, |fake, step| fake.stat([2 * step, 0, 8 * step]))[0], Ok(0.2));
}

#[test]
fn counters_that_go_backwards_or_stand_still_change_nothing_and_then_become_unknown() {
    let mut fake = Fake::new("");
    assert_eq!(
        fake.run(5, |fake, step| fake.stat([100 + 5 * step, 100 + 5 * step, 0]))[0],
        Ok(0.5)
    );
    assert_eq!(fake.run(1, |fake, _| fake.stat([135, 20, 0]))[0], Ok(0.5));
    assert_eq!(fake.run(10, |_, _| {})[0], Ok(0.5));
    assert_eq!(fake.run(20, |_, _| {})[0], Err("the CPU counters are not advancing".into()));
    assert_eq!(fake.run(4, |fake, step| fake.stat([135 + step, 20 + 9 * step, 0]))[0], Ok(0.1));
}

#[test]
fn a_hidden_proc_is_unknown_rather_than_zero() {
    let [cpu, memory] = Fake::new("").run(5, |_, _| {}).map(Result::unwrap_err);
    assert!(cpu.contains("proc/stat") && memory.contains("psi=1"), "{cpu}; {memory}");
}

#[test]
fn psi_needs_no_full_line_and_its_absence_leaves_the_others_working() {
    let mut fake = Fake::new("");
    let readings = fake.run(5, |fake, step| fake.stat([step, step, 0]));
    assert!(readings[0] == Ok(0.5) && readings[1].is_err());
    let stalled = |fake: &Fake, step| {
        fake.write("proc/pressure/memory", &format!("some avg10=0.00 total={}\n", step * 30_000))
    };
    assert_eq!(fake.run(8, stalled)[1], Ok(0.3));
}

#[test]
fn a_saturated_half_cpu_quota_reads_full_in_every_cgroup_layout() {
    let version_1 = [
        ("cpu/cgroup.procs", ""),
        ("cpu/a.slice/cpu.cfs_quota_us", "50000"),
        ("cpu/a.slice/cpu.cfs_period_us", "100000"),
        ("cpu/a.slice/b/cgroup.procs", ""),
    ];
    let layouts: [(&[_], _, _); 3] = [
        (
            &[("a.slice/cpu.max", "50000 100000"), ("a.slice/b/cpu.max", "max 100000")],
            ("cgroup.controllers", ""),
            "a.slice/cpu.stat",
        ),
        (&version_1, ("cpuacct/cgroup.procs", ""), "cpuacct/a.slice/cpuacct.usage"),
        (&version_1, ("unified/cgroup.controllers", ""), "unified/a.slice/cpu.stat"),
    ];
    for (files, marker, usage) in layouts {
        let mut fake = Fake::new("cgroup = \"*.slice/b\"");
        files
            .iter()
            .chain([&marker])
            .for_each(|(path, text)| fake.write(&format!("cgroup/{path}"), text));
        let advance = |fake: &Fake, step: u64| {
            let is_v1 = Path::new(usage).ends_with("cpuacct.usage");
            let used = if is_v1 {
                (step * 50_000_000).to_string()
            } else {
                format!("usage_usec {}\n", step * 50_000)
            };
            fake.write(&format!("cgroup/{usage}"), &used);
            fake.stat([step, 9 * step, 0]);
        };
        assert_eq!(fake.run(5, advance)[0], Ok(1.0), "{usage}");
    }
}

#[test]
fn the_root_cgroup_and_no_quota_read_the_cpus() {
    for name in ["/", "free"] {
        let mut fake = Fake::new(&format!("cgroup = \"{name}\""));
        fake.write("cgroup/cgroup.controllers", "");
        fake.write("cgroup/free/cpu.max", "max 100000");
        assert_eq!(
            fake.run(5, |fake, step| fake.stat([3 * step, 7 * step, 0]))[0],
            Ok(0.3),
            "{name}"
        );
    }
}
