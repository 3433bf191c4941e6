//! The speed and memory of `shedder replay`, beside tcpdump picking out the same SYNs.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::sleep,
    time::Instant,
};

use anyhow::{Result, ensure};
use lab::{
    daemon::{Files, shedder},
    frame::Frame,
    host::{Process, output},
    millis,
};
use shedder_common::{
    Tier,
    packet::{ACK, FIN},
};

use super::{CONFIG, Figures, PORT, interleave, print_header, print_row};

const GIGABYTE: usize = 1_000_000_000;
/// What pcap adds to each frame.
const RECORD_HEADER: usize = 16;

struct Capture {
    name: &'static str,
    path: PathBuf,
    frames: usize,
}

#[derive(Clone, Copy)]
enum Reader {
    Summary,
    Json,
    Tcpdump,
}

/// The most frames that a gigabyte holds, and the most work for each.
fn only_a_syn(syn: Frame) -> Vec<Frame> {
    vec![syn]
}

fn an_upload(syn: Frame) -> Vec<Frame> {
    let data = (0..4).map(|index| syn.then(ACK, index * 1400, 1, &[0; 1400]));
    let ending = [syn.then(FIN | ACK, 5600, 1, &[]), syn.then(ACK, 5601, 2, &[])];
    [syn.clone(), syn.then(ACK, 0, 1, &[])].into_iter().chain(data).chain(ending).collect()
}

impl Capture {
    /// Connections in every tier, over IPv4 and IPv6, up to `bytes`.
    fn write(
        files: &Files,
        name: &'static str,
        bytes: usize,
        connection: fn(Frame) -> Vec<Frame>,
    ) -> Result<Self> {
        let syns = (0..).map(|index| Frame::syn(index % 5 == 0, PORT).marked(Tier::ALL[index % 4]));
        let (path, mut frames, mut written) = (files.path(name), 0, 0);
        let fits = |frame: &Vec<u8>| {
            written += RECORD_HEADER + frame.len();
            frames += usize::from(written <= bytes);
            written <= bytes
        };
        let all = syns.flat_map(connection).map(|frame| frame.bytes());
        lab::write_capture(&path, all.take_while(fits))?;
        Ok(Self { name, path, frames })
    }

    fn to_pcapng(&self, name: &'static str) -> Result<Self> {
        let path = self.path.with_file_name(name);
        output(Command::new("editcap").args(["-F", "pcapng"]).args([&self.path, &path]))?;
        Ok(Self { name, path, frames: self.frames })
    }
}

/// Millions of frames a second, and the peak of resident megabytes.
fn trial(capture: &Capture, reader: Reader, config: &Path) -> Result<[f64; 2]> {
    let is_peer = matches!(reader, Reader::Tcpdump);
    let mut command = Command::new(if is_peer { "tcpdump".into() } else { shedder() });
    if is_peer {
        let syns = "tcp[13] & 0x12 = 2 or ip6[53] & 0x12 = 2";
        command.args(["--count", "-r"]).arg(&capture.path).arg(syns);
    } else {
        command.arg("replay").arg(&capture.path).args(["--keep-tier", "1", "--config"]).arg(config);
        command.args(matches!(reader, Reader::Json).then_some("--json"));
    }
    let (start, mut peak) = (Instant::now(), 0.0);
    let mut process = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()))?;
    while process.0.try_wait()?.is_none() {
        // The field is gone once the process is ending.
        if let Ok(kilobytes) = process.status_field("VmHWM") {
            peak = kilobytes.parse::<f64>()? / 1024.0;
        }
        sleep(millis(1));
    }
    ensure!(process.0.wait()?.success(), "{command:?} failed");
    Ok([capture.frames as f64 / start.elapsed().as_secs_f64() / 1e6, peak])
}

pub fn run(rounds: usize) -> Result<()> {
    let files = Files::new(CONFIG)?;
    let syns = Capture::write(&files, "1 GB of SYNs", GIGABYTE, only_a_syn)?;
    let captures = [
        syns.to_pcapng("the same as pcapng")?,
        Capture::write(&files, "100 MB of SYNs", GIGABYTE / 10, only_a_syn)?,
        Capture::write(&files, "1 GB of uploads", GIGABYTE, an_upload)?,
    ];
    let captures: Vec<_> = [&syns].into_iter().chain(&captures).collect();
    let readers = [Reader::Summary, Reader::Json, Reader::Tcpdump];
    let subjects: Vec<_> =
        captures.iter().flat_map(|capture| readers.map(|reader| (capture, reader))).collect();
    let runs = interleave(rounds, &subjects, |(capture, reader), _| {
        trial(capture, *reader, &files.path("shedder.toml"))
    })?;

    println!("Millions of frames a second: median (worst).");
    print_header(&["capture", "frames", "`replay`", "`--json`", "tcpdump", "`replay`'s peak MB"]);
    for (capture, runs) in captures.iter().zip(runs.chunks(readers.len())) {
        let mut row = vec![capture.name.into(), format!("{:.1} M", capture.frames as f64 / 1e6)];
        row.extend(runs.iter().map(|runs| Figures::of(runs, |run| run[0]).and_lowest(1)));
        row.push(Figures::of(&runs[..2].concat(), |run| run[1]).and_highest(1));
        print_row(&row);
    }
    Ok(())
}
