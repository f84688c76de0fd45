//! Request and response: each caller gets its own completion, whoever reaps it.

#[allow(unsafe_code)]
mod blocking;
#[allow(unsafe_code)]
mod direct;
#[allow(unsafe_code)]
mod entries;
#[allow(unsafe_code, clippy::module_inception)]
mod exchange;
mod pipeline;
mod pipeline_async;
#[allow(unsafe_code)]
mod polled;
mod query;
mod staging;
#[allow(unsafe_code)]
mod state;

pub use direct::DirectRequest;
pub use exchange::{CallError, Exchange};
pub use pipeline::Pipeline;
pub use pipeline_async::AsyncPipeline;
pub use query::{Query, SerialQueue};
pub use staging::{AllocPolicy, StagingPool};

pub(crate) use polled::reap_one_by_one;
