//! The models of a pool that runs one call at a time. `build.rs` compiles this file once for each variant of
//! `parker_pool`.

use std::mem;

use super::parker_pool::ParkerPool;
use crate::Model;
use crate::sync::{Cell, Semaphore, run_threads};

pub const MODELS: &[Model] = &[("exhaustion", check_exhaustion), ("expiry", check_expiry)];

struct State {
    pool: &'static ParkerPool<Semaphore, 2>,
    counter: Cell<u32>,
}

impl Default for State {
    fn default() -> Self {
        let pool = Box::leak(Box::new(ParkerPool::new(Default::default())));
        Self { pool, counter: Cell::default() }
    }
}

impl State {
    fn run_call(&self) {
        self.pool.block_on(async { self.counter.set(self.counter.get() + 1) });
    }
}

/// No two calls share a parker, and each waiter gets it.
fn check_exhaustion() {
    run_threads::<State>(&[State::run_call, State::run_call, State::run_call]);
}

/// A waiter whose deadline passes while it is parked does not consume another's wake-up.
fn check_expiry() {
    let run_with_deadline = |state: &State| {
        let mut is_expired = false;
        let _ = state.pool.block_on_until(async {}, || mem::replace(&mut is_expired, true));
    };
    run_threads::<State>(&[State::run_call, run_with_deadline, State::run_call]);
}
