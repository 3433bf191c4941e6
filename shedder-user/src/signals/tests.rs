//! Signals over made-up `/proc` and cgroup trees, and the follower over made-up sockets.

use std::{fs, path::Path};

use super::{site::Locator, *};
use crate::{
    config::Source,
    sockets::{Socket, State, TcpInfo},
};

const STEP: Duration = Duration::from_millis(100);

struct Fake {
    root: tempfile::TempDir,
    service: Service,
    host: Host,
    sensor: Sensor,
    now: Duration,
}

impl Fake {
    fn new(keys: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let text = format!("[[service]]\nname = \"a\"\nports = [1]\nsignals.queue = false\n{keys}");
        let host =
            Host::new(Roots { proc: root.path().join("proc"), cgroup: root.path().join("cgroup") });
        let service = Source::default().parse(&text).unwrap().services.remove(0);
        Self { root, service, host, sensor: Sensor::default(), now: Duration::ZERO }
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
    fn run(&mut self, count: u64, advance: impl Fn(&Self, u64)) -> [Known<f64>; 2] {
        let mut readings = Vec::new();
        for _ in 0..count {
            self.now += STEP;
            advance(self, self.now.as_millis() as u64 / 100);
            let site = match self.service.cgroup {
                Some(_) => Locator::default().locate(self.now, &self.service, &mut self.host),
                None => Ok(Site::default()),
            };
            self.sensor.relocate(site);
            readings =
                self.sensor.read(self.now, &self.service, &Traffic::default(), &mut self.host);
        }
        [0, 1]
            .map(|index| readings[index].value.clone().map(|value| (value * 100.0).round() / 100.0))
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

fn accepted(id: SocketId, queued: u32, info: TcpInfo) -> Option<Socket> {
    let (state, info) = (State::Established, Some(info));
    Some(Socket { id, tcp: true, state, queued, room: 0, inode: 1, cgroup: None, info })
}

/// Follows a connection every 10 ms for two seconds; `state` gives each one's bytes unread and sent by age.
fn follow(state: impl Fn(u16, Duration) -> (u32, u64)) -> (Follower, Duration) {
    let (mut follower, born) =
        (Follower::default(), |port: u16| Duration::from_millis(10) * port.into());
    for port in 1..=200 {
        let (now, local) = (born(port), "[::1]:1".parse().unwrap());
        follower.follow_new(
            &[(SocketId::of_packets(local, SocketAddr::new(local.ip(), port), 0), now)],
            5.0,
        );
        let socket = |id: &SocketId| {
            let age = now - born(id.peer().port());
            let (queued, bytes_sent) = state(id.peer().port(), age);
            let info = TcpInfo {
                since_data_received: age,
                bytes_received: 40,
                data_segments_in: 1,
                bytes_sent,
                ..TcpInfo::default()
            };
            accepted(*id, queued, info)
        };
        let due = follower.due(now);
        assert!(due.len() <= 48);
        follower.update(now, &due.iter().map(socket).collect::<Vec<_>>());
    }
    (follower, born(200))
}

#[test]
fn a_bounded_sample_measures_a_long_line() {
    let (follower, now) =
        follow(|_, age| if age < Duration::from_secs(1) { (40, 0) } else { (0, 1) });
    let (backlog, wait) = follower.waiting(now, Stage::Unread);
    assert!(
        (450.0..=560.0).contains(&backlog.len) && (900..=1100).contains(&wait.as_millis()),
        "{backlog:?} {wait:?}"
    );
}

#[test]
fn requests_that_others_overtake_are_not_in_line() {
    for (held, stage) in [((40, 0), Stage::Unread), ((0, 0), Stage::Unanswered)] {
        let (follower, now) = follow(|port, _| if port % 3 == 0 { held } else { (0, 1) });
        assert!(follower.waiting(now, stage).1 <= Duration::from_millis(50));
    }
}

#[test]
fn idle_connections_are_polled_less_and_a_request_on_one_is_still_timed_from_its_arrival() {
    let (mut follower, local) = (Follower::default(), "[::1]:1".parse().unwrap());
    let (start, asked_at) = (Duration::from_secs(10), Duration::from_millis(11_010));
    follower.time_requests(true);
    follower.follow_open(start, &[SocketId::of_packets(local, local, 0)], 1);
    let mut polls = [0, 0];
    for now in (0..=100).map(|tick| start + Duration::from_millis(20) * tick) {
        let has_asked = now >= asked_at;
        let info = TcpInfo {
            since_data_received: if has_asked { now - asked_at } else { now },
            data_segments_in: has_asked.into(),
            ..TcpInfo::default()
        };
        let due: Vec<_> = follower.due(now).into_iter().map(|id| accepted(id, 0, info)).collect();
        polls[usize::from(has_asked)] += due.len();
        follower.update(now, &due);
    }
    assert_eq!(polls, [11, 46]);
    assert_eq!(follower.latency(Duration::from_secs(12), 99.0), (Duration::from_millis(990), 1.0));
}
