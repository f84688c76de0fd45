//! virtio-mmio registers that record writes, drop kicks and delay resets.

use std::sync::{Arc, Mutex};

use virtq::dma::AddressSpace;
use virtq::transport::Registers;
use virtq::wire::{QueueAreas, QueueSize, RingLayout, Width, mmio};
use virtq::{DeviceAddress, DeviceType, Mmio};
use virtq_emu::guest::Port;
use virtq_emu::{Attached, Device};

/// An MMIO device's registers, with a record of the writes, and resets that can be slow.
#[derive(Clone)]
pub struct InterceptedMmio(Arc<(Port, Mutex<State>)>);

#[derive(Default)]
struct State {
    writes: Vec<(usize, u32)>,
    /// Called at each read during a reset. The reset completes when it returns true.
    is_due: Option<Box<dyn FnMut() -> bool + Send>>,
    pending_reset: Option<(usize, u32)>,
    max_polls: Option<u32>,
    is_network: bool,
    drops_kicks: bool,
    is_synchronous: bool,
    hidden_queue: Option<u16>,
}

impl InterceptedMmio {
    /// Forwards every access to `device`.
    pub fn new<D: Device>(device: &Attached<D>) -> Self {
        // SAFETY: only one transport is made of these registers, and only `virtq` drives it.
        Self(Arc::new((unsafe { device.registers() }, Mutex::default())))
    }

    /// Probes the registers.
    pub fn transport(&self) -> Mmio<Self> {
        Mmio::new(self.clone()).unwrap().unwrap()
    }

    /// Reports a network device, whose queue reset a driver relies on.
    pub fn into_network(self) -> Self {
        self.0.1.lock().unwrap().is_network = true;
        self
    }

    /// Runs the device before each write returns, as a monitor that serves requests on the guest's thread does.
    pub fn into_synchronous(self) -> Self {
        self.0.1.lock().unwrap().is_synchronous = true;
        self
    }

    /// Reports that `queue` does not exist.
    pub fn with_hidden_queue(self, queue: u16) -> Self {
        self.0.1.lock().unwrap().hidden_queue = Some(queue);
        self
    }

    /// Lowers the number of polls after which a reset times out.
    pub fn with_max_polls(self, max_polls: u32) -> Self {
        self.0.1.lock().unwrap().max_polls = Some(max_polls);
        self
    }

    /// While this is set the device gets no kicks, so it leaves its requests in flight.
    pub fn drop_kicks(&self, drops_kicks: bool) {
        self.0.1.lock().unwrap().drops_kicks = drops_kicks;
    }

    /// Delivers a kick that was dropped.
    pub fn kick(&self, queue: u16) {
        self.0.0.write(mmio::QUEUE_NOTIFY, Width::Word, queue.into());
    }

    /// From now on, a reset of the device or a queue happens only once `is_due` returns true.
    pub fn delay_resets(&self, is_due: impl FnMut() -> bool + Send + 'static) {
        self.0.1.lock().unwrap().is_due = Some(Box::new(is_due));
    }

    /// The values that have been written to `register`.
    pub fn writes_to(&self, register: usize) -> Vec<u32> {
        let writes = &self.0.1.lock().unwrap().writes;
        writes.iter().filter(|write| write.0 == register).map(|write| write.1).collect()
    }

    /// The areas of the queue that was set up last.
    pub fn areas(&self) -> QueueAreas {
        let last = |register| self.writes_to(register).pop().map(u64::from);
        let size = QueueSize::new(last(mmio::QUEUE_NUM).unwrap() as u16).unwrap();
        if let Some(frame) = last(mmio::QUEUE_PFN) {
            return RingLayout::legacy(size, 4096).to_areas(DeviceAddress::new(frame * 4096), size);
        }
        let [descriptors, driver, device] =
            [mmio::QUEUE_DESC_LOW, mmio::QUEUE_DRIVER_LOW, mmio::QUEUE_DEVICE_LOW]
                .map(|low| DeviceAddress::new(last(low + 4).unwrap() << 32 | last(low).unwrap()));
        QueueAreas { size, descriptors, driver, device }
    }
}

// SAFETY: accesses reach the port. A reset is only delayed, and reads report it as incomplete meanwhile.
unsafe impl Registers for InterceptedMmio {
    fn size(&self) -> usize {
        self.0.0.size()
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        let mut state = self.0.1.lock().unwrap();
        if let State { pending_reset: Some((register, value)), is_due: Some(is_due), .. } =
            &mut *state
        {
            if !is_due() {
                // In both Status and QueueReset, 1 means that the reset is incomplete.
                return 1;
            }
            self.0.0.write(*register, Width::Word, *value);
            state.pending_reset = None;
        }
        if let (mmio::QUEUE_NUM_MAX, Some(queue)) = (offset, state.hidden_queue)
            && state.writes.iter().rfind(|write| write.0 == mmio::QUEUE_SEL)
                == Some(&(mmio::QUEUE_SEL, queue.into()))
        {
            return 0;
        }
        if state.is_network && offset == mmio::DEVICE_ID {
            self.0.0.read(offset, width);
            return DeviceType::NETWORK.0;
        }
        drop(state);
        self.0.0.read(offset, width)
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        let mut state = self.0.1.lock().unwrap();
        state.writes.push((offset, value));
        if state.is_due.is_some()
            && matches!((offset, value), (mmio::STATUS, 0) | (mmio::QUEUE_RESET, 1))
        {
            state.pending_reset = Some((offset, value));
        } else if state.pending_reset.is_none()
            && !(state.drops_kicks && offset == mmio::QUEUE_NOTIFY)
        {
            let is_synchronous = state.is_synchronous;
            drop(state);
            self.0.0.write(offset, width, value);
            if is_synchronous && offset == mmio::QUEUE_NOTIFY {
                self.0.0.idle();
            }
        }
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        self.0.0.reaches(space)
    }

    fn max_polls(&self) -> u32 {
        self.0.1.lock().unwrap().max_polls.unwrap_or_else(|| self.0.0.max_polls())
    }

    fn idle(&self) {
        if self.0.1.lock().unwrap().pending_reset.is_none() {
            self.0.0.idle();
        }
    }
}
