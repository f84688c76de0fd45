//! The buses of QEMU's RISC-V `virt` machine, reached through qtest.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use virtq::pci::{self, Apertures, BarRegion, BarSpace, ConfigAccess, PciAddress};
use virtq::transport::Registers;
use virtq::wire::Width;
use virtq::{AnyTransport, Mmio, Pci};

use super::connection::Connection;

/// The virtio-mmio slot that QEMU fills first.
const MMIO_SLOT: u64 = 0x1000_8000;
const MMIO_SLOT_SIZE: usize = 0x200;
const ECAM: u64 = 0x3000_0000;
const PCI_IO: u64 = 0x0300_0000;
const APERTURES: Apertures = Apertures { memory: 0x4000_0000..0x8000_0000, io: 0..0x1_0000 };

/// How long each turn of a driver's wait sleeps, which leaves the CPU to QEMU.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

type Action = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Bus(Arc<Mutex<State>>);

struct State {
    connection: Connection,
    /// An action, and the number of polls until it runs.
    scheduled: Option<(u32, Action)>,
    max_polls: u32,
}

impl Bus {
    pub fn new(connection: Connection) -> Self {
        Self(Arc::new(Mutex::new(State { connection, scheduled: None, max_polls: u32::MAX })))
    }

    pub fn probe_mmio(&self) -> Result<AnyTransport<BusRegion, BusRegion>> {
        let region = BusRegion { bus: self.clone(), address: MMIO_SLOT, size: MMIO_SLOT_SIZE };
        Ok(Mmio::new(region)?.context("the virtio-mmio slot is empty")?.into())
    }

    pub fn probe_pci(&self) -> Result<AnyTransport<BusRegion, BusRegion>> {
        let map = |bar: BarRegion| {
            let base = if bar.space == BarSpace::Io { PCI_IO } else { 0 };
            Some(BusRegion { bus: self.clone(), address: base + bar.address, size: bar.len })
        };
        // SAFETY: the apertures are the machine's, and each case probes its one device once.
        let transport = unsafe {
            pci::assign_bars(self, APERTURES)?;
            let function = pci::scan(self).find(|function| function.device_type().is_some());
            function.map(|function| Pci::probe(function, map)).transpose()?.flatten()
        };
        Ok(transport.context("the PCI bus has no virtio device")?.into())
    }

    /// Runs `action` once the driver has polled `poll_count` more times, so only if it really waits.
    pub fn schedule(&self, poll_count: u32, action: impl FnOnce() + Send + 'static) {
        self.lock().scheduled = Some((poll_count, Box::new(action)));
    }

    /// Runs the scheduled action now, if there is one.
    pub fn run_scheduled(&self) {
        let Some((_, action)) = self.lock().scheduled.take() else { return };
        action();
    }

    /// Sets `Transport::max_polls`. Until then only the case's timeout bounds a wait, so that no result
    /// depends on the host's load.
    pub fn set_max_polls(&self, max_polls: u32) {
        self.lock().max_polls = max_polls;
    }

    /// One turn of a wait.
    pub fn idle(&self) {
        thread::sleep(POLL_INTERVAL);
        let mut state = self.lock();
        state.connection.check_deadline();
        match &mut state.scheduled {
            Some((0, _)) => {
                drop(state);
                self.run_scheduled();
            }
            Some((poll_count, _)) => *poll_count -= 1,
            None => {}
        }
    }

    /// Kills QEMU.
    pub fn close(&self) {
        self.lock().connection.close();
    }

    /// Destructors use the bus while a panic from `Connection` unwinds.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn get_config_address(function: PciAddress, offset: u8) -> u64 {
    ECAM + (u64::from(function.bits()) << 12) + u64::from(offset)
}

impl ConfigAccess for Bus {
    fn read(&self, function: PciAddress, offset: u8) -> u32 {
        self.lock().connection.read(get_config_address(function, offset), Width::Word)
    }

    unsafe fn write(&self, function: PciAddress, offset: u8, value: u32) {
        self.lock().connection.write(get_config_address(function, offset), Width::Word, value);
    }
}

/// A block of registers at a guest-physical address.
pub struct BusRegion {
    bus: Bus,
    address: u64,
    size: usize,
}

// SAFETY: each call is one qtest access within the block, to a device that only its case drives.
unsafe impl Registers for BusRegion {
    fn size(&self) -> usize {
        self.size
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        if !self.contains(offset, width) {
            return u32::MAX;
        }
        self.bus.lock().connection.read(self.address + offset as u64, width)
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        if self.contains(offset, width) {
            self.bus.lock().connection.write(self.address + offset as u64, width, value);
        }
    }

    fn idle(&self) {
        self.bus.idle();
    }

    fn max_polls(&self) -> u32 {
        self.bus.lock().max_polls
    }
}
