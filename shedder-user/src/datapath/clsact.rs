//! tc filters, for kernels without tcx.
//!
//! A filter outlives a daemon that is killed. So while a daemon has one, it announces the
//! filter's handle; a filter of ours that nobody announces is a leftover. aya's own
//! filters cannot be told apart like that, and are removed in whichever namespace drops them.

use std::{
    cell::RefCell,
    io,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result, ensure};
use aya_obj::generated::{
    TC_H_CLSACT, TC_H_MAJ_MASK, TC_H_MIN_EGRESS, TC_H_MIN_INGRESS, TCA_BPF_FD,
    TCA_BPF_FLAG_ACT_DIRECT, TCA_BPF_FLAGS, TCA_BPF_NAME,
};
use bytemuck::{Pod, Zeroable};

use super::{presence::Presence, sys::Direction};
use crate::sockets::{
    interface::{self, Interface},
    netlink::{ACK, DUMP, Netlink, attributes, split},
};

/// What a filter is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Admission,
    Timing,
    Marking,
    PodMarking,
}

impl Role {
    fn name(self) -> &'static [u8] {
        match self {
            Self::Admission => b"shedder_tc\0",
            Self::Timing => b"shedder_timing\0",
            Self::Marking => b"shedder_mark\0",
            Self::PodMarking => b"shedder_pod_mark\0",
        }
    }
}

const FILTER: &str = "filter";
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
    fn filters(interface: u32, direction: Direction) -> Self {
        let minor = match direction {
            Direction::Ingress => TC_H_MIN_INGRESS,
            Direction::Egress => TC_H_MIN_EGRESS,
        };
        Self { interface, parent: TC_H_CLSACT & TC_H_MAJ_MASK | minor, ..Self::default() }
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

/// The filters at one hook in the order in which they run, each with its role if it is ours.
fn list(netlink: &mut Netlink, hook: Message) -> io::Result<Vec<(Message, Option<Role>)>> {
    let (hook, mut found) = (Message { handle: 0, info: 0, ..hook }, Vec::new());
    netlink.request(libc::RTM_GETTFILTER, DUMP, bytemuck::bytes_of(&hook), |body| {
        // One with no handle only heads those of its priority.
        let filter = split::<Message>(body).filter(|(it, _)| it.handle != 0);
        found.extend(
            filter.map(|(it, rest)| {
                (Message { handle: it.handle, info: it.info, ..hook }, role(rest))
            }),
        );
    })?;
    Ok(found)
}

fn role(filter: &[u8]) -> Option<Role> {
    let name = find(find(filter, libc::TCA_OPTIONS)?, TCA_BPF_NAME as u16)?;
    let is_bpf = find(filter, libc::TCA_KIND) == Some(BPF);
    [Role::Admission, Role::Timing, Role::Marking, Role::PodMarking]
        .into_iter()
        .find(|role| is_bpf && role.name() == name)
}

fn remove(netlink: &mut Netlink, filter: &Message) -> io::Result<()> {
    netlink.request(libc::RTM_DELTFILTER, ACK, &filter.with(BPF, &[]), |_| ())
}

/// Dropping it removes the filter. The qdisc stays, since others may have come to use it.
pub(super) struct Filter {
    netlink: RefCell<Netlink>,
    place: Message,
    _presence: Presence,
}

impl Filter {
    /// Adds a filter as early in line as it can.
    pub fn add(
        program: impl AsFd,
        interface: &Interface,
        direction: Direction,
        role: Role,
    ) -> Result<Self> {
        let mut netlink = Netlink::open(None)?;
        add_qdisc(&mut netlink, interface, direction)?;
        // Clear of the small numbers that others choose.
        let handle = fastrand::u32(1 << 16..1 << 31);
        let _presence = Presence::announce(FILTER, handle)?;
        let options = [
            attribute(TCA_BPF_FD as u16, &program.as_fd().as_raw_fd().to_ne_bytes()),
            attribute(TCA_BPF_NAME as u16, role.name()),
            attribute(TCA_BPF_FLAGS as u16, &TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes()),
        ];
        let options = attribute(libc::TCA_OPTIONS, &options.concat());
        let mut priority = 1;
        loop {
            let info = priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
            let place = Message { handle, info, ..Message::filters(interface.index, direction) };
            match netlink.request(libc::RTM_NEWTFILTER, CREATE, &place.with(BPF, &options), |_| ())
            {
                Ok(()) => return Ok(Self { netlink: netlink.into(), place, _presence }),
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

    /// The index of its interface, unless either has gone.
    pub fn interface(&self) -> Option<u32> {
        let request = self.place.with(BPF, &[]);
        let found = self.netlink.borrow_mut().request(libc::RTM_GETTFILTER, 0, &request, |_| ());
        found.ok().map(|()| self.place.interface)
    }

    /// Whether other kinds of filter have the places before its own.
    pub fn is_outranked(&self) -> bool {
        self.place.info >> 16 > 1
    }

    /// Of the filters with one priority, the newest runs first.
    pub fn is_overtaken(&self) -> bool {
        let all = list(&mut self.netlink.borrow_mut(), self.place).unwrap_or_default();
        let first = all.iter().find(|(it, _)| it.info == self.place.info);
        first.is_some_and(|(it, _)| it.handle != self.place.handle)
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        // It fails if the interface has gone, and the filter with it.
        let _ = remove(self.netlink.get_mut(), &self.place);
    }
}

fn add_qdisc(netlink: &mut Netlink, interface: &Interface, direction: Direction) -> Result<()> {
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
        is_clsact || matches!(direction, Direction::Ingress),
        "it has an `ingress` qdisc, which has no egress side; use `clsact` in its place"
    );
    Ok(())
}

/// Whether a running daemon judges the interface's packets by a filter.
pub(super) fn has_live_admission(interface: &Interface) -> io::Result<bool> {
    let all =
        list(&mut Netlink::open(None)?, Message::filters(interface.index, Direction::Ingress))?;
    let mut ours = all.iter().filter(|(_, role)| *role == Some(Role::Admission));
    Ok(ours.any(|(filter, _)| Presence::is_announced(FILTER, filter.handle)))
}

/// Removes the filters that earlier daemons left in this network namespace, and says how many. One
/// of `exec` stays, since its command may still be running.
pub fn remove_leftover_filters() -> Result<usize> {
    let sweep = || -> io::Result<usize> {
        let (mut netlink, mut ours) = (Netlink::open(None)?, Vec::new());
        for interface in interface::list()? {
            for direction in [Direction::Ingress, Direction::Egress] {
                ours.extend(list(&mut netlink, Message::filters(interface.index, direction))?);
            }
        }
        ours.retain(|(filter, role)| {
            role.is_some_and(|role| role != Role::Marking)
                && !Presence::is_announced(FILTER, filter.handle)
        });
        ours.iter().try_for_each(|(filter, _)| remove(&mut netlink, filter)).map(|()| ours.len())
    };
    sweep().context("cannot remove the tc filters that an earlier daemon left")
}
