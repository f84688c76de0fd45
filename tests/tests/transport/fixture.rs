//! A device with several queues, and ways to record or override what a driver reads.

use std::sync::{Arc, Mutex};

use virtq::device::{Device as Handle, Needs, Setup};
use virtq::dma::AddressSpace;
use virtq::pci::{BarRegion, Message};
use virtq::queue::Writable;
use virtq::transport::Registers;
use virtq::wire::pci::{common, legacy};
use virtq::wire::{ByteOrder, Field, Le64, QueueIndex, Width, mmio};
use virtq::{
    AnyTransport, Buffer, DeviceType, Error, Features, Mmio, Options, Pci, Platform, Queue,
    Transport, wait,
};
use virtq_emu::devices::Queues;
use virtq_emu::guest::{PciFunction, Port};
use virtq_emu::queue::Outcome;
use virtq_emu::transport::Interrupt;
use virtq_emu::{Attached, BlkDevice, Device, Interface, Machine, Model, Violation};
use virtq_tests::expire_after;
use zerocopy::IntoBytes;

/// The bus addresses that the PCI model's BARs start with.
pub const LEGACY_BAR: u64 = 0x8000;
pub const MODERN_BAR: u64 = 0x80_0000_0000;

pub fn attach_disk(interface: Interface) -> (Machine, Attached<BlkDevice>) {
    let machine = Machine::new();
    let device = machine.attach(BlkDevice::in_memory(1 << 16), Model::new(interface));
    (machine, device)
}

/// Replies to each request with the index of its queue. Its configuration is one number.
#[derive(Default)]
pub struct IndexDevice {
    pub number: u64,
}

impl IndexDevice {
    pub const TYPE: DeviceType = DeviceType(60);
    pub const QUEUES: u16 = 3;
    pub const NUMBER: Field<Le64> = Field::new(0);

    pub fn attach(model: Model) -> (Machine, Attached<Self>) {
        let machine = Machine::new();
        let device = machine.attach(Self::default(), model);
        (machine, device)
    }
}

impl Device for IndexDevice {
    fn device_type(&self) -> DeviceType {
        Self::TYPE
    }

    fn queue_count(&self) -> u16 {
        Self::QUEUES
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        order.convert(Le64::new(self.number)).as_bytes().into()
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8], order: ByteOrder) {
        let mut number = order.convert(Le64::new(self.number));
        number.as_mut_bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
        self.number = order.convert(number).get();
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        (0..Self::QUEUES).try_for_each(|queue| {
            queues.serve(QueueIndex(queue), |chain| {
                chain.writer.write(&[queue as u8]);
                Ok(Outcome::Done)
            })
        })
    }
}

/// The driver for a [`IndexDevice`].
#[derive(Debug)]
pub struct IndexDriver {
    pub device: Handle,
    pub queues: Vec<Queue<Writable<Buffer>>>,
}

impl IndexDriver {
    pub fn start_setup(transport: impl Transport, platform: impl Platform) -> Result<Setup, Error> {
        let needs = Needs {
            device_type: IndexDevice::TYPE,
            features: Features::empty(),
            queues: IndexDevice::QUEUES,
        };
        Setup::new(transport, platform, needs, Options::new())
    }

    pub fn create_queue(setup: &mut Setup, index: u16) -> Result<Queue<Writable<Buffer>>, Error> {
        Queue::new(setup, QueueIndex(index))
    }

    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        let mut setup = Self::start_setup(transport, platform)?;
        let queues = (0..IndexDevice::QUEUES).map(|index| Self::create_queue(&mut setup, index));
        Ok(Self { queues: queues.collect::<Result<_, _>>()?, device: setup.finish()? })
    }

    /// Sends a request, and asks for an interrupt when it is done.
    pub fn submit(&mut self, queue: u16) {
        let reply = Writable(Buffer::new(self.device.platform(), 1).unwrap());
        let queue = &mut self.queues[usize::from(queue)];
        queue.submit(reply).unwrap();
        assert!(!queue.arm());
        queue.kick();
    }

    pub fn round_trip(&mut self, queue: u16) {
        self.submit(queue);
        let timeout = expire_after(101);
        let done = wait::block_on(&mut self.queues[usize::from(queue)], timeout, Queue::pop);
        assert_eq!(done.unwrap().request.0[..], [queue as u8]);
    }

    pub fn number(&self) -> Result<u64, Error> {
        self.device.with_config(|config| config.get(IndexDevice::NUMBER)).map(Le64::get)
    }
}

/// Records a device's interrupts. The closure takes those since it was last called.
pub fn record_interrupts(device: &Attached<IndexDevice>) -> impl Fn() -> Vec<Interrupt> + use<> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    device.on_interrupt(move |interrupt| log.lock().unwrap().push(interrupt));
    move || std::mem::take(&mut *seen.lock().unwrap())
}

/// One register access. The address is a bus address on PCI, and an offset on virtio-mmio.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read(u64, Width),
    Write(u64, Width, u32),
}

/// Intercepts an access. Its second argument forwards the access to the device.
type Hook = Arc<dyn Fn(Access, &dyn Fn() -> u32) -> u32 + Send + Sync>;

/// A kernel's own register access. The device is stepped after each write, and not on each iteration
/// of a wait, which keeps polling cheap.
pub struct HookedRegisters {
    port: Port,
    base: u64,
    hook: Hook,
}

// SAFETY: the hooks of these tests never confirm a reset that the device has not performed.
unsafe impl Registers for HookedRegisters {
    fn size(&self) -> usize {
        self.port.size()
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        (self.hook)(Access::Read(self.base + offset as u64, width), &|| {
            self.port.read(offset, width)
        })
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        (self.hook)(Access::Write(self.base + offset as u64, width, value), &|| {
            self.port.write(offset, width, value);
            self.port.idle();
            0
        });
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        self.port.reaches(space)
    }

    fn max_polls(&self) -> u32 {
        self.port.max_polls()
    }
}

pub fn hook_mmio(
    device: &Attached<impl Device>,
    hook: impl Fn(Access, &dyn Fn() -> u32) -> u32 + Send + Sync + 'static,
) -> Result<Option<Mmio<HookedRegisters>>, Error> {
    // SAFETY: only `virtq` drives the registers.
    let port = unsafe { device.registers() };
    Mmio::new(HookedRegisters { port, base: 0, hook: Arc::new(hook) })
}

pub fn hook_pci(
    device: &Attached<impl Device>,
    messages: &[Message],
    hook: impl Fn(Access, &dyn Fn() -> u32) -> u32 + Send + Sync + 'static,
) -> Pci<HookedRegisters> {
    hook_function(&raw_function(device), messages, hook)
}

/// As [`hook_pci`], but the device keeps its state.
pub fn hook_function(
    raw: &PciFunction,
    messages: &[Message],
    hook: impl Fn(Access, &dyn Fn() -> u32) -> u32 + Send + Sync + 'static,
) -> Pci<HookedRegisters> {
    let hook = Arc::new(hook);
    let map = |region: BarRegion| {
        Some(HookedRegisters {
            port: raw.window(region)?,
            base: region.address,
            hook: hook.clone(),
        })
    };
    // SAFETY: any earlier transport is gone, and the model writes no message to memory.
    unsafe { Pci::probe_msix(raw.function().unwrap(), map, messages) }.unwrap().unwrap()
}

pub fn hook_transport(
    device: &Attached<impl Device>,
    interface: Interface,
    hook: impl Fn(Access, &dyn Fn() -> u32) -> u32 + Send + Sync + 'static,
) -> AnyTransport<HookedRegisters, HookedRegisters> {
    if interface.is_pci() {
        hook_pci(device, &[], hook).into()
    } else {
        hook_mmio(device, hook).unwrap().unwrap().into()
    }
}

pub fn raw_function(device: &Attached<impl Device>) -> PciFunction {
    // SAFETY: in these tests only `virtq` returns the device memory.
    unsafe { device.pci_function() }
}

/// A transport, and a closure that returns every access made through it so far.
pub fn trace_transport(
    device: &Attached<impl Device>,
    interface: Interface,
) -> (AnyTransport<HookedRegisters, HookedRegisters>, impl Fn() -> Vec<Access>) {
    let trace = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&trace);
    let transport = hook_transport(device, interface, move |access, pass| {
        log.lock().unwrap().push(access);
        pass()
    });
    (transport, move || trace.lock().unwrap().clone())
}

/// A hook that changes what one register reads as.
pub fn override_read(
    register: u64,
    change: impl Fn(u32) -> u32,
) -> impl Fn(Access, &dyn Fn() -> u32) -> u32 {
    move |access, pass| match access {
        Access::Read(address, _) if address == register => change(pass()),
        _ => pass(),
    }
}

pub fn locate_modern(register: usize) -> u64 {
    MODERN_BAR + register as u64
}

pub fn status_register(interface: Interface) -> u64 {
    match interface {
        Interface::Pci => locate_modern(common::DEVICE_STATUS),
        Interface::LegacyPci => LEGACY_BAR + legacy::DEVICE_STATUS as u64,
        _ => mmio::STATUS as u64,
    }
}

pub fn config_start(interface: Interface) -> u64 {
    match interface {
        Interface::Pci => locate_modern(virtq_tests::violations::pci::CONFIG),
        Interface::LegacyPci => LEGACY_BAR + legacy::config_offset(false) as u64,
        _ => mmio::CONFIG as u64,
    }
}
