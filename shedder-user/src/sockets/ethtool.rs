//! What a NIC's driver says of itself.

use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

const GET_DRIVER_INFO: u32 = 0x03;
const GET_FLAGS: u32 = 0x25;
const GET_CHANNELS: u32 = 0x3c;

/// Each part is absent if the driver does not say.
pub struct Nic {
    pub driver: Option<String>,
    pub has_lro: bool,
    pub strips_vlan_tags: bool,
    /// Receive queues in use, and the most that there can be.
    pub queues: Option<(u32, u32)>,
}

/// The words of the answer, after the command.
fn query(name: &str, command: u32) -> Option<[u32; 63]> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    let mut words = [0_u32; 64];
    words[0] = command;
    // SAFETY: `ifreq` is plain data, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1).zip(name.bytes()) {
        *slot = byte as _;
    }
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: these commands only read the device, and their answers are smaller than `words`.
    let status =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    words.last_chunk().copied().filter(|_| status == 0)
}

impl Nic {
    pub fn describe(name: &str) -> Self {
        let driver = |info: [u32; 63]| {
            String::from_utf8_lossy(bytemuck::cast_slice(&info[..8])).trim_end_matches('\0').into()
        };
        let flags = query(name, GET_FLAGS).map_or(0, |flags| flags[0]);
        Self {
            driver: query(name, GET_DRIVER_INFO).map(driver),
            has_lro: flags & 1 << 15 != 0,
            strips_vlan_tags: flags & 1 << 8 != 0,
            queues: query(name, GET_CHANNELS)
                .map(|channels| (channels[7] + channels[4], channels[3].max(channels[0])))
                .filter(|queues| queues.1 > 0),
        }
    }
}
