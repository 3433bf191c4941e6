//! A small reader for each protocol, which says where its messages begin and end.
//!
//! A reader is a function from one *field* of at most eight bytes to what that field means, as
//! [`Marks`]. It then says what to skip and which field it wants next. The [`Stream`] gathers fields
//! however segments cut them, so no reader knows of segments, and none has a loop for the verifier to walk.
//! A reader that meets what it did not expect says [`Marks::LOST`].

mod client_hello;
mod dialog;
mod field;
pub(crate) mod http1;
mod http2;
mod marks;
mod mysql;
mod opening;
mod postgres;
pub(crate) mod proxy_header;
mod reader;
mod redis;
mod step;
mod stream;
pub(crate) mod tls;
mod unknown;

pub(crate) use dialog::{Dialog, Protocol};
pub use field::{BLOCK, Block};
pub use marks::Marks;
pub(crate) use reader::Reader;
pub(crate) use step::{begins_request, step};
pub use stream::Side;
pub(crate) use stream::Stream;
