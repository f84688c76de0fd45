//! How each monitor parses and completes a descriptor chain, where that departs from the standard.

use virtq::wire::blk::{self, Header};
use virtq::wire::{DeviceType, Features, QueueIndex, net};

use super::Monitor;
use super::preset::Preset;
use crate::Violation;
use crate::devices::{ActiveQueue, Handler, QueueFilter};
use crate::queue::{Capacity, Chain, Outcome};

/// Firecracker reads its tap only when the posted buffers could hold its largest frame.
const FIRECRACKER_RECEIVE_THRESHOLD: u64 = 65562;

/// Firecracker's smallest receive buffer without `MRG_RXBUF`.
const FIRECRACKER_MIN_RECEIVE_BUFFER: u64 = 1526;

const HEADER_LEN: u64 = size_of::<Header>() as u64;

impl QueueFilter for Preset {
    fn is_queue_ready(
        &mut self,
        queue: QueueIndex,
        active_queue: &mut ActiveQueue,
    ) -> Result<bool, Violation> {
        if !self.is_firecracker_receive_queue(queue) {
            return Ok(true);
        }
        let is_ready = matches!(
            active_queue.peek_capacity(FIRECRACKER_RECEIVE_THRESHOLD)?,
            Capacity::Sufficient(_)
        );
        let (state, posted) = (&mut self.state, active_queue.queue.peeked_bytes());
        // Once the threshold has been reached, a shortage only means that the driver holds frames.
        state.has_reached_receive_threshold |= is_ready;
        state.receive_error = (posted != 0 && !state.has_reached_receive_threshold).then(|| {
            format!(
                "{} receives nothing until {FIRECRACKER_RECEIVE_THRESHOLD} bytes of buffers are \
                 posted, and queue {queue} has {posted}\n  post more buffers, or larger ones",
                self.monitor
            )
        });
        Ok(is_ready)
    }

    fn serve_chain(
        &mut self,
        queue: QueueIndex,
        features: Features,
        chain: &mut Chain<'_>,
        handler: &mut Handler<'_>,
    ) -> Result<Outcome, Violation> {
        if let Some(orphans) = &mut self.state.new_orphans
            && orphans.queue == queue
        {
            let (outcome, write) = chain.defer_writes(handler);
            orphans.writes.extend(matches!(outcome, Ok(Outcome::Done)).then_some(write));
            return outcome;
        }
        match (self.monitor, self.device_type) {
            (Monitor::Firecracker | Monitor::Firecracker1_16, DeviceType::BLOCK) => {
                self.serve_firecracker_block(chain, handler)
            }
            (Monitor::CloudHypervisor, DeviceType::BLOCK) => {
                self.serve_cloud_hypervisor_block(chain, handler)
            }
            (Monitor::Kvmtool, DeviceType::BLOCK) => {
                // The number of data bytes, in either direction.
                let total_len = chain.reader.remaining() + chain.writer.remaining();
                self.serve_with_used_len(
                    queue,
                    chain,
                    handler,
                    total_len.saturating_sub(HEADER_LEN + 1),
                )
            }
            (Monitor::Kvmtool, DeviceType::NETWORK | DeviceType::CONSOLE) if queue.0 % 2 == 1 => {
                // The number of bytes transmitted.
                self.serve_with_used_len(queue, chain, handler, chain.reader.remaining())
            }
            _ if self.is_firecracker_receive_queue(queue)
                && !features.contains(net::MRG_RXBUF)
                && chain.writer.remaining() < FIRECRACKER_MIN_RECEIVE_BUFFER =>
            {
                self.record_error(&format!(
                    "returns a receive buffer of {} bytes unused\n  without MRG_RXBUF it needs \
                     {FIRECRACKER_MIN_RECEIVE_BUFFER}",
                    chain.writer.remaining()
                ));
                Ok(Outcome::Done)
            }
            _ => handler(chain),
        }
    }
}

impl Preset {
    fn is_firecracker_receive_queue(&self, queue: QueueIndex) -> bool {
        self.monitor.is_firecracker() && self.device_type == DeviceType::NETWORK && queue.0 == 0
    }

    fn serve_with_used_len(
        &mut self,
        queue: QueueIndex,
        chain: &mut Chain<'_>,
        handler: &mut Handler<'_>,
        used_len: u64,
    ) -> Result<Outcome, Violation> {
        let writable = chain.writer.remaining();
        let outcome = handler(chain)?;
        chain.set_used_len(used_len);
        if outcome == Outcome::Done {
            self.check_used_len(queue, used_len, writable);
        }
        Ok(outcome)
    }

    /// Descriptor 0 is the header, 1 the data, and 2 the status. A flush may omit the data.
    fn serve_firecracker_block(
        &mut self,
        chain: &mut Chain<'_>,
        handler: &mut Handler<'_>,
    ) -> Result<Outcome, Violation> {
        let (lens, readable) = (chain.descriptor_lens(), chain.reader.remaining());
        if let [HEADER_LEN, 1] | [HEADER_LEN, _, 1] = lens[..] {
            return handler(chain);
        }
        self.record_error(&format!(
            "takes descriptors 0, 1 and 2 of a block request as the header, the data and the status, \
             and a request has lengths {lens:?}\n  give the header and the status a descriptor each; without SEG_MAX, send one data descriptor a request"
        ));
        match lens[..] {
            // The status lands on the first byte of the read's second data descriptor.
            [HEADER_LEN, data_len, _, ..] if readable == HEADER_LEN => {
                chain.truncate_writable(data_len + 1);
                handler(chain)
            }
            // It fails to parse, and is returned with nothing written.
            _ => Ok(Outcome::Done),
        }
    }

    /// The first descriptor is the header, and the last is the status.
    fn serve_cloud_hypervisor_block(
        &mut self,
        chain: &mut Chain<'_>,
        handler: &mut Handler<'_>,
    ) -> Result<Outcome, Violation> {
        let lens = chain.descriptor_lens();
        if let [HEADER_LEN, .., 1] = lens[..] {
            return handler(chain);
        }
        self.record_error(&format!(
            "takes the first descriptor of a block request as the header and the last as the status, \
             and a request has lengths {lens:?}\n  give the header and the status a descriptor each"
        ));
        let status_len = lens.last().copied().unwrap_or(0);
        chain.writer.write_zeroes(chain.writer.remaining().saturating_sub(status_len));
        chain.writer.write(&[blk::S_IOERR]);
        Ok(Outcome::Done)
    }
}
