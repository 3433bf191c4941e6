//! Tells the next program which replica a packet is in, where its address does not: on a loopback, or if two have the same.
//!
//! Each replica has a copy with an address of its own. The other programs are too large to load for each.

#![no_std]
#![no_main]

mod runtime;

use aya_ebpf::{Global, bindings::TC_ACT_UNSPEC, macros::classifier, programs::TcContext};

#[unsafe(no_mangle)]
static HOME: Global<[u32; 4]> = Global::new([0; 4]);

#[classifier]
fn shedder_home(context: TcContext) -> i32 {
    let [a, b, c, d] = HOME.load();
    // SAFETY: the kernel passes a valid context, whose `cb` is scratch space for tc programs.
    let write =
        |at: usize, word| unsafe { (&raw mut (*context.skb.skb).cb[at]).write_volatile(word) };
    write(0, a);
    write(1, b);
    write(2, c);
    write(3, d);
    TC_ACT_UNSPEC
}
