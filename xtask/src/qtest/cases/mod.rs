//! One file of cases for each device type.

mod balloon;
mod block;
mod console;
mod display;
mod entropy;
mod input;
mod network;
mod ninep;
mod peer;
mod sound;
mod virtio_fs;
mod vsock;

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use anyhow::Result;
use virtq::{Error, Spin, Wait};

use super::machine::Config;
use crate::qemu::machine::{Ring, Transport};

pub const ALL: &[&[Case]] = &[
    balloon::CASES,
    block::CASES,
    console::CASES,
    display::CASES,
    entropy::CASES,
    input::CASES,
    network::CASES,
    ninep::CASES,
    sound::CASES,
    virtio_fs::CASES,
    vsock::CASES,
];

/// The number of polls after which a call times out or is cancelled.
const TIMEOUT_POLLS: u32 = 20;

/// The number of polls after which a stalled device resumes, or a driver stops waiting for one that
/// does not.
const STALL_POLLS: u32 = 100;

pub struct Case {
    pub name: &'static str,
    pub supports: fn(&Config) -> bool,
    pub run: fn(&Config) -> Result<()>,
}

impl Case {
    const fn new(name: &'static str, run: fn(&Config) -> Result<()>) -> Self {
        Self { name, supports: |_| true, run }
    }

    const fn only_if(self, supports: fn(&Config) -> bool) -> Self {
        Self { supports, ..self }
    }
}

fn has_queue_reset(config: &Config) -> bool {
    config.transport == Transport::Pci
}

/// `vhost-device-vsock` and `virtiofsd` have only modern split rings.
fn has_vhost_user_rings(config: &Config) -> bool {
    !config.transport.is_legacy() && config.ring == Ring::Split && !config.in_order
}

/// How a caller stops waiting for a call.
#[derive(Clone, Copy)]
enum Abandon {
    Timeout,
    Cancel,
}

/// What becomes of a stalled back end while the driver waits for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Stall {
    /// It resumes, so it must receive all that the driver accepted.
    Temporary,
    /// It does not, so the driver must stop waiting.
    Permanent,
}

/// A wait that expires after `TIMEOUT_POLLS`.
fn create_timeout() -> impl Wait {
    let mut poll_count = 0;
    Spin.until(move || {
        poll_count += 1;
        poll_count > TIMEOUT_POLLS
    })
}

/// Polls `future` up to `TIMEOUT_POLLS` times. If it is still pending, drops it and returns `TimedOut`.
fn poll_then_cancel<T>(future: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let mut future = pin!(future);
    for _ in 0..TIMEOUT_POLLS {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return result;
        }
    }
    Err(Error::TimedOut)
}

/// Turns `TimedOut` into `None`.
fn allow_timeout<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::TimedOut) => Ok(None),
        result => result.map(Some),
    }
}

/// Returns `len` bytes that depend on `seed`, and are all below `POISON`.
fn generate_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u8(..super::memory::POISON)).collect()
}
