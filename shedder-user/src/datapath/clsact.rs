//! tc filters, for kernels without tcx.
//!
//! A filter outlives a daemon that is killed. So while a daemon has one, it holds an abstract socket
//! named after the filter's handle; a filter of ours whose socket is free is a leftover. aya's own
//! filters cannot be told apart like that, and are removed in whichever namespace drops them.

use std::{
    cell::RefCell,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::{Context, Result, ensure};
use aya_obj::generated::{
    TC_H_CLSACT, TC_H_MAJ_MASK, TC_H_MIN_EGRESS, TC_H_MIN_INGRESS, TCA_BPF_FD,
    TCA_BPF_FLAG_ACT_DIRECT, TCA_BPF_FLAGS, TCA_BPF_NAME,
};
use bytemuck::{Pod, Zeroable};

use super::sys::Direction;
use crate::sockets::{
    interface::{self, Interface},
    netlink::{ACK, DUMP, Netlink, attributes, split},
};

const NAME: &[u8] = b"shedder_timing\0";
const BPF: &[u8] = b"bpf\0";
const CLSACT: &[u8] = b"clsact\0";
const CREATE: u16 = ACK | (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
/// How far down the line a filter goes when other kinds of filter have the first places.
const LAST_PRIORITY: u32 = 16;

/// `tcmsg`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Message {
    family: u32,
    interface: u32,
    handle: u32,
    parent: u32,
    /// For a filter, its priority above its protocol.
    info: u32,
}

impl Message {
    fn filters(interface: &Interface, direction: Direction) -> Self {
        let minor = match direction {
            Direction::Ingress => TC_H_MIN_INGRESS,
            Direction::Egress => TC_H_MIN_EGRESS,
        };
        Self {
            interface: interface.index,
            parent: TC_H_CLSACT & TC_H_MAJ_MASK | minor,
            ..Self::default()
        }
    }

    fn with(&self, kind: &[u8], rest: &[u8]) -> Vec<u8> {
        [bytemuck::bytes_of(self), &attribute(libc::TCA_KIND, kind), rest].concat()
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [bytemuck::bytes_of(&[4 + value.len() as u16, kind]), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
}

fn hold(handle: u32) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!(
        "shedder-filter-{handle:x}"
    ))?)?;
    socket.shutdown(std::net::Shutdown::Both).map(|()| socket)
}

fn remove(netlink: &mut Netlink, filter: &Message) -> io::Result<()> {
    netlink.request(libc::RTM_DELTFILTER, ACK, &filter.with(BPF, &[]), |_| ())
}

/// Dropping it removes the filter. The qdisc stays, since others may have come to use it.
pub(super) struct Filter {
    netlink: RefCell<Netlink>,
    place: Message,
    _held: UnixDatagram,
}

impl Filter {
    /// Adds a filter as early in line as it can.
    pub fn add(program: impl AsFd, interface: &Interface, direction: Direction) -> Result<Self> {
        let mut netlink = Netlink::open(None)?;
        add_qdisc(&mut netlink, interface)?;
        // Clear of the small numbers that others choose.
        let handle = fastrand::u32(1 << 16..1 << 31);
        let held = hold(handle)?;
        let options = [
            attribute(TCA_BPF_FD as u16, &program.as_fd().as_raw_fd().to_ne_bytes()),
            attribute(TCA_BPF_NAME as u16, NAME),
            attribute(TCA_BPF_FLAGS as u16, &TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes()),
        ];
        let options = attribute(libc::TCA_OPTIONS, &options.concat());
        let mut priority = 1;
        loop {
            let info = priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
            let place = Message { handle, info, ..Message::filters(interface, direction) };
            match netlink.request(libc::RTM_NEWTFILTER, CREATE, &place.with(BPF, &options), |_| ())
            {
                Ok(()) => return Ok(Self { netlink: netlink.into(), place, _held: held }),
                Err(error)
                    if error.raw_os_error() == Some(libc::EINVAL) && priority < LAST_PRIORITY =>
                {
                    priority += 1
                }
                Err(error) => {
                    return Err(error)
                        .context("cannot add a filter, which takes the module cls_bpf");
                }
            }
        }
    }

    pub fn exists(&self) -> bool {
        let request = self.place.with(BPF, &[]);
        self.netlink.borrow_mut().request(libc::RTM_GETTFILTER, 0, &request, |_| ()).is_ok()
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        // It fails if the interface has gone, and the filter with it.
        let _ = remove(self.netlink.get_mut(), &self.place);
    }
}

fn add_qdisc(netlink: &mut Netlink, interface: &Interface) -> Result<()> {
    let qdisc = Message {
        interface: interface.index,
        handle: TC_H_CLSACT & TC_H_MAJ_MASK,
        parent: TC_H_CLSACT,
        ..Message::default()
    };
    match netlink.request(libc::RTM_NEWQDISC, CREATE, &qdisc.with(CLSACT, &[]), |_| ()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        added => {
            return added.context("cannot add a clsact qdisc, which takes the module sch_ingress");
        }
    }
    // An `ingress` qdisc would take an egress filter too, and run it on the wrong packets.
    let mut is_clsact = false;
    netlink.request(libc::RTM_GETQDISC, DUMP, bytemuck::bytes_of(&qdisc), |body| {
        is_clsact |= split::<Message>(body).is_some_and(|(found, rest)| {
            found.interface == interface.index && find(rest, libc::TCA_KIND) == Some(CLSACT)
        });
    })?;
    ensure!(
        is_clsact,
        "it has an `ingress` qdisc, which has no egress side; use `clsact` in its place"
    );
    Ok(())
}

/// Removes the timing filters that a killed daemon left in this network namespace, and says how many.
pub fn remove_leftover_filters() -> Result<usize> {
    let sweep = || -> io::Result<usize> {
        let (mut netlink, mut ours) = (Netlink::open(None)?, Vec::new());
        for interface in interface::list()? {
            for direction in [Direction::Ingress, Direction::Egress] {
                let all = Message::filters(&interface, direction);
                netlink.request(libc::RTM_GETTFILTER, DUMP, bytemuck::bytes_of(&all), |body| {
                    let filter = split::<Message>(body).filter(|(_, rest)| is_ours(rest));
                    ours.extend(filter.map(|(it, _)| Message {
                        handle: it.handle,
                        info: it.info,
                        ..all
                    }));
                })?;
            }
        }
        ours.retain(|filter| hold(filter.handle).is_ok());
        ours.iter().try_for_each(|filter| remove(&mut netlink, filter)).map(|()| ours.len())
    };
    sweep().context("cannot remove the tc filters that an earlier daemon left")
}

fn is_ours(filter: &[u8]) -> bool {
    let name = find(filter, libc::TCA_OPTIONS).and_then(|all| find(all, TCA_BPF_NAME as u16));
    find(filter, libc::TCA_KIND) == Some(BPF) && name == Some(NAME)
}
