//! Virtqueues: one API over split and packed rings.
//!
//! | type | job |
//! |---|---|
//! | [`Queue`] | Takes [`Request`]s, which own their buffers, and returns them as [`Completion`]s |
//! | [`StandaloneQueue`] | A `Queue` for a kernel that has its own transport code |
//! | [`Exchange`] | Adds blocking and `async` calls that each get their own response |
//! | [`Query`] | A ready-made request: one message out, and one back |
//! | [`SerialQueue`] | Sends one `Query` at a time, and keeps a late response for the next call |
//! | [`Pipeline`], [`AsyncPipeline`], [`StagingPool`] | Copy a caller's slice through several requests in flight |
//! | [`MessageQueue`](message::MessageQueue) | Carries whole messages, such as those of 9P or FUSE, with their data in scattered pages |
//! | [`Receiver`], [`Transmitter`] | Carry packets or streams through buffers that they recycle |

mod buffered;
mod exchange;
mod map_while;
pub mod message;
mod payload;
mod ring;

pub use buffered::{BufferGuard, BufferPoolConfig, Receiver, Transmitter};
pub use exchange::{
    AllocPolicy, AsyncPipeline, CallError, DirectRequest, Exchange, Pipeline, Query, SerialQueue,
    StagingPool,
};
pub use payload::{Payload, Scattered};
pub use ring::{
    Access, Chain, Completion, Header, Queue, Readable, Request, StandaloneQueue, Status, Tagged,
    Writable, Written,
};

pub(crate) use buffered::div_ceil;
pub(crate) use exchange::reap_one_by_one;
pub(crate) use map_while::MapWhile;
