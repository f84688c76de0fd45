//! Blocking and `async` calls.

mod blocking;
mod handlers;
mod soundness;
mod tasks;
mod threads;
