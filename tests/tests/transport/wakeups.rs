//! A device that goes idle with work left has requested a kick or a wake-up for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;

use virtq::wire::{DeviceAddress, DeviceType, Features, Status, net};
use virtq_emu::devices::Queues;
use virtq_emu::memory::GuestMemory;
use virtq_emu::{BlkDevice, Device, Interface, Machine, Model, NetDevice, Violation};
use virtq_tests::raw_driver::Part::{Readable, Writable};
use virtq_tests::raw_driver::blk::{AVAILABLE, DATA, DESCRIPTORS, SIZE, USED, WRITE};
use virtq_tests::raw_driver::{QUEUE_SELECT, RawDriver};

/// A network device whose driver publishes receive buffers just after a poll, as one on another core
/// can. That driver finds kicks suppressed, and sends none.
struct RacedDevice {
    net: NetDevice,
    /// The memory and the available index to write after the next poll.
    pending_index: Option<(GuestMemory, u16)>,
}

impl Device for RacedDevice {
    fn device_type(&self) -> DeviceType {
        self.net.device_type()
    }

    fn features(&self) -> Features {
        net::MRG_RXBUF
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        self.net.serve(queues)?;
        if let Some((memory, index)) = self.pending_index.take() {
            memory.write(DeviceAddress::new(AVAILABLE + 2), &index.to_le_bytes()).unwrap();
        }
        Ok(())
    }
}

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

fn attach<D: Device>(device: D) -> RawDriver<D> {
    let model = Model::new(Interface::Mmio);
    let driver = RawDriver::new(Machine::new(), device, Interface::Mmio, model);
    driver.probe();
    driver
}

#[test]
fn kicks_are_enabled_after_a_late_buffer_that_is_still_insufficient() {
    for features in [Features::empty(), Features::EVENT_IDX] {
        for initial_count in [0_u16, 1] {
            let driver = attach(RacedDevice { net: NetDevice::new(), pending_index: None });
            driver.negotiate(features | net::MRG_RXBUF);
            driver.write(QUEUE_SELECT, 0_u16);
            driver.enable_queue_at(&RawDriver::<BlkDevice>::areas());
            driver.add_status(Status::DRIVER_OK);
            for index in 0..2 {
                let address = DATA + 100 * u64::from(index);
                driver.write_descriptor(DESCRIPTORS, index, address, 100, [WRITE, 0]);
                driver.write_memory(AVAILABLE + 4 + 2 * u64::from(index), &index.to_le_bytes());
            }
            driver.write_memory(AVAILABLE + 2, &initial_count.to_le_bytes());
            driver.notify(0);
            // SAFETY: a stepped device runs on this thread.
            let memory = unsafe { driver.memory.alias() };
            driver.device.with(|device| {
                device.net.inject(&[0xff; 500]).unwrap();
                device.pending_index = Some((memory, initial_count + 1));
            });
            driver.device.step();

            let (address, expected) = if features.contains(Features::EVENT_IDX) {
                (USED + 4 + 8 * u64::from(SIZE), initial_count + 1)
            } else {
                (USED, 0)
            };
            assert_eq!(
                driver.read_memory(DeviceAddress::new(address), 2),
                expected.to_le_bytes(),
                "{features:?}, initial_count {initial_count}"
            );
            driver.device.assert_no_violations();
        }
    }
}

#[test]
fn a_loopback_device_wakes_itself_after_it_drops_a_full_backlog() {
    let driver = attach(NetDevice::looped());
    let [mut receive_ring, mut transmit_ring] = driver.start(Features::empty(), 8, [0, 1]);
    for _ in 0..NetDevice::BACKLOG {
        driver.device.with(|device| device.inject(&[0xff; 60])).unwrap();
    }
    driver.submit(&mut transmit_ring, &[Readable(&[0; 72])]);
    assert_eq!(driver.collect_used_lens(&transmit_ring), [0_u32; 0]);
    let flag = Arc::new(WakeFlag(AtomicBool::new(false)));
    driver.device.with(|device| device.attach(Arc::clone(&flag).into()));

    // No frame fits in this buffer, so the poll completes no chain.
    driver.submit(&mut receive_ring, &[Writable(20)]);
    driver.device.step();
    assert!(flag.0.load(Relaxed));
    assert_eq!(driver.collect_used_lens(&transmit_ring), [0]);
}
