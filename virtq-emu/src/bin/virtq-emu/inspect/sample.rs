//! Samples a running guest, to find the devices and queues that do not move.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use virtq::wire::{QueueAreas, RingFormat};
use virtq_emu::queue::inspect::Snapshot;

use super::device::{DeviceModel, DeviceStatus};
use super::monitor::Monitor;

/// State is static once it is unchanged for this many samples, at this interval.
const SAMPLE_COUNT: usize = 10;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// The parts of a device that every sample has found the same.
pub struct DeviceSample {
    /// The first sample.
    pub status: DeviceStatus,
    pub is_status_static: bool,
    /// The static queues. One that is not enabled, or that vhost has not started, is `None`.
    pub queues: HashMap<u16, Option<RingSample>>,
}

#[derive(Clone, PartialEq)]
pub struct RingSample {
    pub areas: QueueAreas,
    format: RingFormat,
    /// The two indices of a split ring, or the descriptors of a packed one.
    bytes: Vec<u8>,
}

impl RingSample {
    pub fn read(monitor: &mut Monitor, areas: QueueAreas, format: RingFormat) -> Result<Self> {
        let spans = match format {
            RingFormat::Split => vec![(areas.driver.offset(2), 2), (areas.device.offset(2), 2)],
            RingFormat::Packed => vec![(areas.descriptors, format.area_lens(areas.size)[0])],
        };
        let mut bytes = Vec::new();
        for (address, len) in spans {
            if monitor.is_ram(address, len) {
                let start = bytes.len();
                bytes.resize(start + len, 0);
                monitor.read(address, &mut bytes[start..])?;
            }
        }
        Ok(Self { areas, format, bytes })
    }

    pub fn is_unchanged(&self, monitor: &mut Monitor) -> bool {
        Self::read(monitor, self.areas, self.format).is_ok_and(|sample| sample == *self)
    }

    /// Waits for the ring to move, and returns whether it did.
    pub fn wait_for_change(&self, monitor: &mut Monitor) -> bool {
        (0..3 * SAMPLE_COUNT).any(|_| {
            thread::sleep(SAMPLE_INTERVAL);
            !self.is_unchanged(monitor)
        })
    }
}

/// Returns a sample for each of `models`.
pub fn sample_devices(monitor: &mut Monitor, models: &[DeviceModel]) -> Result<Vec<DeviceSample>> {
    let mut samples: Vec<_> =
        models.iter().map(|model| DeviceSample::read(monitor, model)).collect::<Result<_>>()?;
    for _ in 0..SAMPLE_COUNT {
        thread::sleep(SAMPLE_INTERVAL);
        for (model, sample) in models.iter().zip(&mut samples) {
            let status = model.query_status(monitor)?;
            // The driver has changed the status, so the device may have new queues.
            if status.bits() != sample.status.bits() {
                sample.queues.clear();
            }
            sample.is_status_static &= status == sample.status;
            sample
                .queues
                .retain(|_, ring| ring.as_ref().is_none_or(|ring| ring.is_unchanged(monitor)));
        }
    }
    Ok(samples)
}

impl DeviceSample {
    fn read(monitor: &mut Monitor, model: &DeviceModel) -> Result<Self> {
        let (status, mut queues) = (model.query_status(monitor)?, HashMap::new());
        // The guest could start vhost at any moment, and then the non-vhost command would stop a ring.
        let may_start = model.has_back_end(&status) && !status.vhost_started;
        if !may_start && !status.is_translated(monitor) {
            for queue in status.iter_queues() {
                let Some(reply) = model.query_queue(monitor, &status, queue)? else { continue };
                let ring =
                    reply.areas().map(|areas| RingSample::read(monitor, areas, status.format()));
                queues.insert(queue, ring.transpose()?);
            }
        }
        Ok(Self { status, is_status_static: true, queues })
    }
}
