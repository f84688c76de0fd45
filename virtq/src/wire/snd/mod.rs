//! The sound device (§5.14).
//!
//! It has no legacy form. Where a legacy transport carries one, it is little-endian all the same.

mod codes;
mod info;
mod messages;

pub use codes::{ChannelPosition, Format, RATES_HZ};
pub use info::{ChannelMap, Direction, Event, JackInfo, StreamInfo};
pub use messages::*;
