//! Frames through a vhost-user back end that sends each one back.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use virtq::net::NetOptions;
use virtq::wire::net::{ETH_DATA_LEN, ETH_HLEN};
use virtq::{Error, Net, wait};
use virtq_emu::Remote;

use super::phase::measure_phase;
use crate::bench::case::{Case, Wait};
use crate::bench::latency::Latency;
use crate::bench::round::{Round, run_phases};
use crate::bench::sweep::Defaults;
use crate::disk::Host;
use crate::status::Failure;

/// The depth is half of the default ring, since a back end may drop a frame that finds no buffer.
pub const DEFAULTS: Defaults = Defaults { segments: 1, bytes: 64, depth: 128, batch: 32 };

/// Two locally administered addresses, and the EtherType that IEEE 802 reserves for experiments.
const HEADER: [u8; ETH_HLEN] = [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x88, 0xb5];

const MIN_FRAME_LEN: usize = 60;
const MAX_MTU: u16 = 9000;

/// Batches between two readings of the clock.
const CLOCK_STRIDE: usize = 16;

/// Enough guest memory for a buffer in each entry of both rings, at the back end's largest MTU.
pub fn memory_size(case: &Case) -> usize {
    2 * case.size * (66 << 10)
}

pub fn validate_cases(remote: &Remote, cases: &[Case]) -> Result<(), Failure> {
    // vhost-user has no message for the device type, so another type first fails here.
    let net = open_driver(remote, &cases[0], MAX_MTU).map_err(|failure| {
        let (Failure::Fault(error) | Failure::Input(error)) = failure;
        Failure::input(anyhow!("{error:#}; check that it is a network device"))
    })?;
    let mtu = net.control.mtu();
    let max_len = mtu.min(MAX_MTU.into()) + ETH_HLEN;
    match cases.iter().find(|case| !(MIN_FRAME_LEN..=max_len).contains(&case.bytes)) {
        Some(Case { bytes, .. }) => Err(Failure::input(anyhow!(
            "--bytes {bytes} is not a frame's length, which is from {MIN_FRAME_LEN} to {max_len}"
        ))),
        None => Ok(()),
    }
}

/// Runs one round on a fresh driver.
pub fn run_round(
    remote: &Remote,
    case: &Case,
    time: Duration,
    latency: &mut Latency,
) -> Result<Round, Failure> {
    let net = open_driver(remote, case, ETH_DATA_LEN.max((case.bytes - ETH_HLEN) as u16))?;
    let mut loopback = Loopback { remote, case, net, sent_count: 0, received_count: 0 };
    run_phases(case, time, latency, |time, latency| {
        measure_phase(remote, time, |deadline| loopback.run_until(deadline, latency))
    })
}

fn open_driver(remote: &Remote, case: &Case, mtu: u16) -> Result<Net, Failure> {
    let size = case.size as u16;
    let options = NetOptions::from(case.options()).buffers(size, size).mtu(mtu);
    Net::with_options(remote.transport(), remote.platform(), options)
        .map_err(|error| remote.explain_error(error))
}

struct Loopback<'a> {
    remote: &'a Remote,
    case: &'a Case,
    net: Net,
    /// Also the next frame's sequence number, which follows its header.
    sent_count: u64,
    received_count: u64,
}

impl Loopback<'_> {
    /// Keeps `depth` frames in flight until `deadline`, waits for them, and returns the number of
    /// frames.
    fn run_until(
        &mut self,
        deadline: Instant,
        mut latency: Option<&mut Latency>,
    ) -> Result<u64, Failure> {
        let count_before = self.received_count;
        loop {
            for _ in 0..CLOCK_STRIDE {
                self.send_frames(latency.as_deref_mut())
                    .map_err(|error| self.explain_error(error))?;
                self.receive_frames(latency.as_deref_mut())?;
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        while self.received_count != self.sent_count {
            self.receive_frames(latency.as_deref_mut())?;
        }
        Ok(self.received_count - count_before)
    }

    /// Sends up to a batch for each kick, until `depth` frames are in flight or no buffer is free.
    /// At least one frame is then in flight.
    fn send_frames(&mut self, mut latency: Option<&mut Latency>) -> Result<(), Error> {
        if self.sent_count == self.received_count {
            wait::block_on(&mut self.net.tx, self.remote.spin(), |tx| {
                Ok(tx.can_send()?.then_some(()))
            })?;
        }
        loop {
            let first = self.sent_count;
            let end =
                (first + self.case.batch as u64).min(self.received_count + self.case.depth as u64);
            let start = latency.is_some().then(Instant::now);
            while self.sent_count < end {
                let pushed = self.net.tx.push(self.case.bytes, |frame| {
                    let (header, payload) = frame.split_at_mut(ETH_HLEN);
                    header.copy_from_slice(&HEADER);
                    payload.fill(0);
                    payload[..8].copy_from_slice(&self.sent_count.to_le_bytes());
                    Ok(())
                })?;
                let Some(()) = pushed else { break };
                self.sent_count += 1;
            }
            if self.sent_count == first {
                return Ok(());
            }
            if let Some((latency, start)) = latency.as_mut().zip(start) {
                latency.record_submission((self.sent_count - first) as usize, start);
            }
            self.net.tx.kick()?;
        }
    }

    /// Waits for at least one frame, takes up to a batch, and checks each one's length and number.
    fn receive_frames(&mut self, latency: Option<&mut Latency>) -> Result<(), Failure> {
        let (Case { batch, bytes, .. }, rx) = (*self.case, &mut self.net.rx);
        let mut first_invalid = None;
        let attempt = |rx: &mut virtq::net::Rx| {
            let count = rx.reap(batch, |frame| {
                let number = self.received_count;
                let is_valid = frame.is_ok_and(|frame| {
                    frame.data.len() == bytes && frame.data[ETH_HLEN..][..8] == number.to_le_bytes()
                });
                if !is_valid || number == self.sent_count {
                    first_invalid.get_or_insert(number);
                }
                self.received_count += 1;
            })?;
            Ok((count != 0).then_some(count))
        };
        let count = match self.case.wait {
            Wait::Poll => wait::block_on(rx, self.remote.spin(), attempt),
            Wait::Interrupt => {
                wait::block_on(rx, self.remote.sleep(), attempt).inspect(|_| rx.disarm())
            }
        };
        let count = count.map_err(|error| self.explain_error(error))?;
        if let Some(number) = first_invalid {
            return Err(Failure::fault(anyhow!(
                "the back end lost, reordered or changed frame {number}, or sent one of its own; \
                 if it drops frames that find no receive buffer, lower --depth"
            )));
        }
        if let Some(latency) = latency {
            latency.record_completions(count, Instant::now());
        }
        Ok(())
    }

    fn explain_error(&self, error: Error) -> Failure {
        match (self.remote.check(), error) {
            (Ok(()), Error::TimedOut) => Failure::fault(anyhow!(
                "frame {} did not return within {:?}; the back end must be a network device that \
                 sends each frame back, and drops none at this --depth",
                self.received_count,
                self.remote.timeout()
            )),
            _ => self.remote.explain_error(error),
        }
    }
}
