//! The totals of CPU time and of stalls that a service's `/proc` and cgroup files hold.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    config::{Service, SignalKind},
    discovery::{ServiceScope, Usage},
    engine::{
        Known,
        observation::{CpuTotals, Resources, Stalls},
    },
    procfs::{Roots, parse, process, read},
};

/// The files of one round of reading, so that each is read once for all services.
pub struct Files<'a> {
    roots: &'a Roots,
    texts: HashMap<PathBuf, Known<String>>,
}

impl<'a> Files<'a> {
    pub fn under(roots: &'a Roots) -> Self {
        Self { roots, texts: HashMap::new() }
    }

    fn text(&mut self, path: &Path) -> Known<&str> {
        let text = self.texts.entry(path.into()).or_insert_with_key(|path| read(path));
        text.as_deref().map_err(Clone::clone)
    }
}

/// Reads one service's resources.
#[derive(Default)]
pub struct ResourceReader {
    memory: StallReader,
    cpu: StallReader,
    io: StallReader,
}

impl ResourceReader {
    pub fn read(
        &mut self,
        now: Duration,
        service: &Service,
        scope: &Known<ServiceScope>,
        files: &mut Files,
    ) -> Resources {
        let wants = |kind: SignalKind| service.has_signal(|wanted| *wanted == kind);
        let scope = || scope.as_ref().map_err(Clone::clone);
        let wants_cpu = wants(SignalKind::Cpu) || wants(SignalKind::CpuStall);
        let cpu = wants_cpu.then(|| cpu_totals(scope()?, files));
        let mut stalls = |reader: &mut StallReader, kind, resource| {
            wants(kind).then(|| reader.read(resource, scope()?, files))
        };
        Resources {
            read_at: now,
            cpu,
            memory_stall: stalls(&mut self.memory, SignalKind::MemoryStall, "memory"),
            cpu_stall: stalls(&mut self.cpu, SignalKind::CpuStall, "cpu"),
            io_stall: stalls(&mut self.io, SignalKind::IoStall, "io"),
        }
    }
}

fn cpu_totals(scope: &ServiceScope, files: &mut Files) -> Known<CpuTotals> {
    let tick = 1.0 / rustix::param::clock_ticks_per_second() as f64;
    let path = files.roots.proc.join("stat");
    let mut totals = CpuTotals::default();
    for (cpu, times) in parse::cpu_times(files.text(&path)?) {
        if scope.cpus.is_empty() || scope.cpus.contains(&cpu) {
            totals.tasks += times.tasks as f64 * tick;
            totals.busy += (times.tasks as f64 + times.interrupts as f64) * tick;
            totals.idle += times.idle as f64 * tick;
            totals.summed.cpus += 1;
        }
    }
    if totals.summed.cpus == 0 {
        return Err(format!("{} lists none of the service's CPUs", path.display()).into());
    }
    let mut sum = |usages: &[Usage]| -> Known<f64> {
        let used = usages.iter().map(|usage| match usage {
            Usage::File(path) => files.text(path).map(parse::cpu_usage),
            Usage::Process(pid) => Ok(process::cpu_time(*pid)),
        });
        let used: Vec<_> = of_those_left(used)?.into_iter().flatten().collect();
        totals.summed.clocks += used.len();
        Ok(used.iter().sum::<Duration>().as_secs_f64())
    };
    totals.own = sum(&scope.usage)?;
    if let Some((cpus, usages)) = &scope.quota {
        (totals.quota, totals.summed.quota_cpus) = (sum(usages)? / cpus, *cpus);
    }
    Ok(totals)
}

/// Cgroups come and go between two searches for them, so it is a fault only if none can be read.
fn of_those_left<T>(readings: impl Iterator<Item = Known<T>>) -> Known<Vec<T>> {
    let mut fault = None;
    let left: Vec<_> = readings.filter_map(|it| it.map_err(|why| fault = Some(why)).ok()).collect();
    fault.filter(|_| left.is_empty()).map_or(Ok(left), Err)
}

#[derive(Default)]
struct StallReader {
    totals: HashMap<PathBuf, Duration>,
    worst: Duration,
}

impl StallReader {
    fn read(&mut self, resource: &str, scope: &ServiceScope, files: &mut Files) -> Known<Stalls> {
        let host_wide = scope.pressure_cgroups.is_empty();
        let of_host = host_wide.then(|| files.roots.proc.join("pressure").join(resource));
        let name = format!("{resource}.pressure");
        let paths = scope.pressure_cgroups.iter().map(|cgroup| cgroup.join(&name)).chain(of_host);
        let totals = of_those_left(paths.map(|path| {
            let text =
                files.text(&path).map_err(|why| format!("{why}; PSI may need psi=1 at boot"))?;
            let stalled = parse::stalled(text)
                .ok_or_else(|| format!("{} has no `some` total", path.display()))?;
            Ok((path, stalled))
        }))?;
        let growth = |(path, total): &(PathBuf, Duration)| {
            Some(total.saturating_sub(*self.totals.get(path)?))
        };
        self.worst += totals.iter().filter_map(growth).max().unwrap_or_default();
        self.totals = totals.into_iter().collect();
        Ok(Stalls { host_wide, worst: self.worst })
    }
}
