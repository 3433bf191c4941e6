//! The `bpf` commands for links, pins and test runs.
//!
//! aya's own attach falls back to netlink, which replaces other programs and outlives a crash, and
//! its link update detaches the link when it fails. Neither is acceptable on a live interface.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    time::Duration,
};

use aya_obj::generated::{
    BPF_F_AFTER, BPF_F_BEFORE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_link_info, bpf_link_type,
};

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    fn tcx(self) -> bpf_attach_type {
        match self {
            Self::Ingress => bpf_attach_type::BPF_TCX_INGRESS,
            Self::Egress => bpf_attach_type::BPF_TCX_EGRESS,
        }
    }
}

/// Runs a command on attributes that are zero but for what `fill` sets. Returns its result, and the
/// attributes as the kernel left them.
///
/// # Safety
///
/// Any pointer that `fill` sets must be valid for the command's use of it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<(i32, bpf_attr)> {
    // SAFETY: every field is a number.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the caller vouches for the contents. An older kernel accepts a longer tail of zeroes.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command as i32, &raw mut attributes, size_of::<bpf_attr>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok((result as i32, attributes)) }
}

fn raw(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

/// Attaches an XDP program. The kernel refuses if the interface has one, and detaches this one when
/// the last descriptor or pin of the link goes.
pub fn create_link(program: impl AsFd, interface: u32, flags: u32) -> io::Result<OwnedFd> {
    link(program, interface, bpf_attach_type::BPF_XDP, flags, 0)
}

/// Attaches a tc program right behind `leader`, or else ahead of all others, until the link's descriptor is closed.
pub fn create_tcx_link(
    program: impl AsFd,
    interface: u32,
    direction: Direction,
    leader: Option<BorrowedFd>,
) -> io::Result<OwnedFd> {
    let (flags, relative) = leader.map_or((BPF_F_BEFORE, 0), |it| (BPF_F_AFTER, raw(&it)));
    link(program, interface, direction.tcx(), flags, relative)
}

/// The ids of the programs at an interface's tcx ingress, in their order.
pub fn tcx_programs(interface: u32) -> io::Result<Vec<u32>> {
    // The most that the kernel attaches.
    let mut ids = vec![0_u32; 64];
    let fill = |attributes: &mut bpf_attr| {
        attributes.query.__bindgen_anon_1.target_ifindex = interface;
        attributes.query.attach_type = Direction::Ingress.tcx() as u32;
        attributes.query.prog_ids = ids.as_mut_ptr() as u64;
        attributes.query.__bindgen_anon_2.count = ids.len() as u32;
    };
    // SAFETY: the pointer and count are those of `ids`; `query` is the member filled.
    let count = unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, fill)?.1.query.__bindgen_anon_2.count };
    ids.truncate(count as usize);
    Ok(ids)
}

fn link(
    program: impl AsFd,
    interface: u32,
    kind: bpf_attach_type,
    flags: u32,
    relative: u32,
) -> io::Result<OwnedFd> {
    let fill = |attributes: &mut bpf_attr| {
        attributes.link_create.__bindgen_anon_1.prog_fd = raw(&program);
        attributes.link_create.__bindgen_anon_2.target_ifindex = interface;
        attributes.link_create.attach_type = kind as u32;
        attributes.link_create.flags = flags;
        attributes.link_create.__bindgen_anon_3.tcx.__bindgen_anon_1.relative_fd = relative;
    };
    // SAFETY: there is no pointer, and the command returns a new descriptor.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, fill).map(|(fd, _)| OwnedFd::from_raw_fd(fd)) }
}

pub fn update_link(link: impl AsFd, program: impl AsFd) -> io::Result<()> {
    let fill = |attributes: &mut bpf_attr| {
        attributes.link_update.link_fd = raw(&link);
        attributes.link_update.__bindgen_anon_1.new_prog_fd = raw(&program);
    };
    // SAFETY: there is no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, fill).map(drop) }
}

pub fn detach_link(link: impl AsFd) -> io::Result<()> {
    let fill = |attributes: &mut bpf_attr| attributes.link_detach.link_fd = raw(&link);
    // SAFETY: there is no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, fill).map(drop) }
}

/// What a link attaches, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub link: u32,
    pub is_xdp: bool,
    /// Zero if the interface has gone, or the link has been detached.
    pub interface: u32,
    pub program: u32,
}

pub fn link_target(link: impl AsFd) -> io::Result<Target> {
    // SAFETY: every field is a number.
    let mut info: bpf_link_info = unsafe { std::mem::zeroed() };
    let fill = |attributes: &mut bpf_attr| {
        attributes.info.bpf_fd = raw(&link);
        attributes.info.info_len = size_of::<bpf_link_info>() as u32;
        attributes.info.info = &raw mut info as u64;
    };
    // SAFETY: the pointer is to `info`, and the length is its size.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, fill)? };
    let is_xdp = info.type_ == bpf_link_type::BPF_LINK_TYPE_XDP as u32;
    if !is_xdp && info.type_ != bpf_link_type::BPF_LINK_TYPE_TCX as u32 {
        return Err(io::Error::other("another kind of link"));
    }
    let place = info.__bindgen_anon_1;
    // SAFETY: the type says which member the kernel filled.
    let interface = unsafe { if is_xdp { place.xdp.ifindex } else { place.tcx.ifindex } };
    Ok(Target { link: info.id, is_xdp, interface, program: info.prog_id })
}

pub fn pin(object: impl AsFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let fill = |attributes: &mut bpf_attr| {
        attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
        attributes.__bindgen_anon_4.bpf_fd = raw(&object);
    };
    // SAFETY: the pointer is to a string that outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, fill).map(drop) }
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let fill =
        |attributes: &mut bpf_attr| attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the pointer is to a string that outlives the call, which returns a new descriptor.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET, fill).map(|(fd, _)| OwnedFd::from_raw_fd(fd)) }
}

pub struct TestRun {
    pub action: u32,
    /// The length of the frame afterwards.
    pub len: usize,
    pub mean_time: Duration,
}

/// Runs a program `repeat` times on `frame`, and leaves the result in `out` unless that is empty.
pub fn test_run(
    program: impl AsFd,
    frame: &[u8],
    out: &mut [u8],
    repeat: u32,
) -> io::Result<TestRun> {
    run_in(&[], program, frame, out, repeat)
}

/// Runs it once, with only `linear` bytes in the frame's first buffer. Older kernels refuse.
pub fn test_run_split(
    (program, is_xdp): (impl AsFd, bool),
    frame: &[u8],
    linear: u32,
    out: &mut [u8],
) -> io::Result<TestRun> {
    // The start of an `xdp_md` or of a `__sk_buff`, as far as its `data_end`.
    let mut context = vec![0; if is_xdp { 1 } else { 20 }];
    context.push(linear);
    run_in(&context, program, frame, out, 1)
}

fn run_in(
    context: &[u32],
    program: impl AsFd,
    frame: &[u8],
    out: &mut [u8],
    repeat: u32,
) -> io::Result<TestRun> {
    let fill = |attributes: &mut bpf_attr| {
        attributes.test.prog_fd = raw(&program);
        attributes.test.data_in = frame.as_ptr() as u64;
        attributes.test.data_size_in = frame.len() as u32;
        attributes.test.data_out = if out.is_empty() { 0 } else { out.as_mut_ptr() as u64 };
        attributes.test.data_size_out = out.len() as u32;
        attributes.test.repeat = repeat;
        attributes.test.ctx_in = if context.is_empty() { 0 } else { context.as_ptr() as u64 };
        attributes.test.ctx_size_in = size_of_val(context) as u32;
    };
    // SAFETY: the pointers are to the three slices, with their lengths; `test` is the member filled.
    let run = unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, fill)?.1.test };
    Ok(TestRun {
        action: run.retval,
        len: run.data_size_out as usize,
        mean_time: Duration::from_nanos(run.duration.into()),
    })
}
