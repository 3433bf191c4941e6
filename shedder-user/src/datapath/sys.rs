//! The `bpf` commands for links, pins and test runs.
//!
//! aya's own attach falls back to netlink, which replaces other programs and outlives a crash, and
//! its link update detaches the link when it fails. Neither is acceptable on a live interface.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    time::Duration,
};

const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const PROG_TEST_RUN: i32 = 10;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const LINK_DETACH: i32 = 34;
const ATTACH_TYPE_XDP: u32 = 37;
const LINK_TYPE_XDP: u32 = 6;

/// # Safety
///
/// `attributes` must be the start of `bpf_attr` for `command`, and any pointer in it valid for that use.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the contents; the kernel takes what is left out as zero.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

fn raw(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

/// Attaches an XDP program. The kernel refuses if the interface has one, and detaches this one when
/// the last descriptor or pin of the link goes.
pub fn create_link(program: impl AsFd, interface: u32, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: these are the command's first four fields, and it returns a new descriptor.
    unsafe {
        bpf(LINK_CREATE, &mut [raw(&program), interface, ATTACH_TYPE_XDP, flags])
            .map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub fn update_link(link: impl AsFd, program: impl AsFd) -> io::Result<()> {
    // SAFETY: these are the command's first two fields.
    unsafe { bpf(LINK_UPDATE, &mut [raw(&link), raw(&program)]).map(drop) }
}

pub fn detach_link(link: impl AsFd) -> io::Result<()> {
    // SAFETY: this is the command's only field.
    unsafe { bpf(LINK_DETACH, &mut raw(&link)).map(drop) }
}

/// The interface that an XDP link is on, zero if it has gone, and the id of its program.
pub fn link_target(link: impl AsFd) -> io::Result<(u32, u32)> {
    #[repr(C)]
    struct Query(u32, u32, u64);
    // `bpf_link_info`: type, id, program, padding, and for XDP the interface.
    let mut info = [0_u32; 6];
    // SAFETY: the pointer is to `info`, and the length is its size.
    unsafe {
        bpf(
            OBJ_GET_INFO_BY_FD,
            &mut Query(raw(&link), size_of_val(&info) as u32, info.as_mut_ptr() as u64),
        )?
    };
    if info[0] == LINK_TYPE_XDP {
        Ok((info[4], info[2]))
    } else {
        Err(io::Error::other("not an XDP link"))
    }
}

#[repr(C)]
struct PathAndFd(u64, u32, u32);

pub fn pin(object: impl AsFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the pointer is to a string that outlives the call.
    unsafe { bpf(OBJ_PIN, &mut PathAndFd(path.as_ptr() as u64, raw(&object), 0)).map(drop) }
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the pointer is to a string that outlives the call, which returns a new descriptor.
    unsafe {
        bpf(OBJ_GET, &mut PathAndFd(path.as_ptr() as u64, 0, 0)).map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub struct TestRun {
    pub action: u32,
    /// The length of the frame afterwards.
    pub len: usize,
    pub mean_time: Duration,
}

/// Runs an XDP program `repeat` times on `frame`, and leaves the result in `out` unless that is empty.
pub fn test_run(
    program: impl AsFd,
    frame: &[u8],
    out: &mut [u8],
    repeat: u32,
) -> io::Result<TestRun> {
    #[repr(C)]
    struct Attributes {
        program: u32,
        action: u32,
        sizes: [u32; 2],
        data: [u64; 2],
        repeat: u32,
        nanos: u32,
    }
    let sizes = [frame.len() as u32, out.len() as u32];
    let data = [frame.as_ptr() as u64, if out.is_empty() { 0 } else { out.as_mut_ptr() as u64 }];
    let mut run = Attributes { program: raw(&program), action: 0, sizes, data, repeat, nanos: 0 };
    // SAFETY: the pointers are to `frame` and `out`, with their lengths.
    unsafe { bpf(PROG_TEST_RUN, &mut run)? };
    Ok(TestRun {
        action: run.action,
        len: run.sizes[1] as usize,
        mean_time: Duration::from_nanos(run.nanos.into()),
    })
}
