//! Checks, inspects and draws a ring through a second view of its memory.
//!
//! [`RingReader`] copies chains and accepts any contents. `validator` holds the rules for a copied
//! chain, and `control` those for the flags and event words. [`RingChecker`], [`inspect`] and
//! [`draw`] are built on these three.

mod access;
mod chain;
mod control;
mod descriptor;
mod draw;
mod fifo;
pub(crate) mod hints;
mod history;
pub mod inspect;
mod live;
mod reader;
mod validator;

pub use draw::draw;

pub(crate) use descriptor::Descriptor;
pub(crate) use draw::{Observer, draw_ring};
#[cfg(vhost_user)]
pub(crate) use history::History;
pub(crate) use live::RingChecker;
pub(crate) use reader::RingReader;
