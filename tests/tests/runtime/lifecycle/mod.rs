//! Device initialization, reset and teardown.

mod abandoned;
mod negotiation;
mod recovery;
mod teardown;
