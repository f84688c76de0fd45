//! The driver's register accesses, on virtio-mmio and modern PCI.

use virtq::transport::Registers;
use virtq::wire::pci::{Command, capability, common, header, msix};
use virtq::wire::{DeviceAddress, Features, QueueAreas, Status, Width, mmio};
use virtq_emu::guest::{PciFunction, Port};
use virtq_emu::memory::GuestMemory;
use virtq_emu::{Attached, Device, Interface, Machine, Model};

/// A register that both modern interfaces have: its virtio-mmio offset, and its offset and width in
/// PCI's common configuration structure.
#[derive(Clone, Copy)]
pub struct Register(usize, usize, Width);

/// The device status.
pub const STATUS: Register = Register(mmio::STATUS, common::DEVICE_STATUS, Width::Byte);
/// Selects the queue that the other queue registers refer to.
pub const QUEUE_SELECT: Register = Register(mmio::QUEUE_SEL, common::QUEUE_SELECT, Width::Half);
/// The queue size that the driver chooses.
pub const QUEUE_SIZE: Register = Register(mmio::QUEUE_NUM, common::QUEUE_SIZE, Width::Half);
/// The maximum queue size.
pub const QUEUE_SIZE_MAX: Register = Register(mmio::QUEUE_NUM_MAX, common::QUEUE_SIZE, Width::Half);
/// Enables the queue.
pub const QUEUE_READY: Register = Register(mmio::QUEUE_READY, common::QUEUE_ENABLE, Width::Half);
/// Resets the queue.
pub const QUEUE_RESET: Register = Register(mmio::QUEUE_RESET, common::QUEUE_RESET, Width::Half);
const DEVICE_FEATURES_SELECT: Register =
    Register(mmio::DEVICE_FEATURES_SEL, common::DEVICE_FEATURE_SELECT, Width::Word);
const DEVICE_FEATURES: Register =
    Register(mmio::DEVICE_FEATURES, common::DEVICE_FEATURE, Width::Word);
const DRIVER_FEATURES_SELECT: Register =
    Register(mmio::DRIVER_FEATURES_SEL, common::DRIVER_FEATURE_SELECT, Width::Word);
const DRIVER_FEATURES: Register =
    Register(mmio::DRIVER_FEATURES, common::DRIVER_FEATURE, Width::Word);

/// A driver in single steps, which a test can omit, reorder or corrupt.
pub struct RawDriver<D: Device> {
    /// The host side of the device.
    pub device: Attached<D>,
    /// The virtio-mmio registers, or BAR 4.
    pub registers: Port,
    /// All of the machine's memory.
    pub memory: GuestMemory,
    function: Option<PciFunction>,
    pub(super) machine: Machine,
}

impl<D: Device> RawDriver<D> {
    /// Attaches `device` to `machine`, and accesses no register. `interface` is that of `model`.
    pub fn new(machine: Machine, device: D, interface: Interface, model: Model) -> Self {
        let device = machine.attach(device, model);
        // SAFETY: the device is given only memory that this driver owns, and never frees or borrows.
        let (function, registers, memory) = unsafe {
            let function = interface.is_pci().then(|| device.pci_function());
            let registers = match &function {
                Some(function) => function.bar(4).unwrap(),
                None => device.registers(),
            };
            (function, registers, machine.memory())
        };
        Self { device, registers, memory, function, machine }
    }

    /// The configuration space of a PCI device.
    pub fn function(&self) -> &PciFunction {
        self.function.as_ref().expect("the device is on PCI")
    }

    /// Reads the identification registers on virtio-mmio, or enables the function on PCI.
    pub fn probe(&self) {
        if self.function.is_some() {
            return self.write_command(Command::MEMORY | Command::BUS_MASTER);
        }
        assert_eq!(self.read_mmio(mmio::MAGIC_VALUE), mmio::MAGIC);
        assert_ne!(self.read_mmio(mmio::VERSION), 0);
        let device_id = self.read_mmio(mmio::DEVICE_ID);
        assert_eq!(device_id, self.device.with(|device| device.device_type()).0);
    }

    /// Writes the PCI command register.
    pub fn write_command(&self, command: Command) {
        self.function().write_config(header::COMMAND, Width::Half, command.bits().into());
    }

    /// Reads the virtio-mmio register at `offset`.
    pub fn read_mmio(&self, offset: usize) -> u32 {
        self.registers.read(offset, Width::Word)
    }

    /// Writes the virtio-mmio register at `offset`.
    pub fn write_mmio(&self, offset: usize, value: u32) {
        self.registers.write(offset, Width::Word, value);
    }

    fn locate(&self, Register(mmio_offset, pci_offset, width): Register) -> (usize, Width) {
        if self.function.is_some() { (pci_offset, width) } else { (mmio_offset, Width::Word) }
    }

    /// Reads `register` on either interface.
    pub fn read(&self, register: Register) -> u32 {
        let (offset, width) = self.locate(register);
        self.registers.read(offset, width)
    }

    /// Writes `register` on either interface.
    pub fn write(&self, register: Register, value: impl Into<u32>) {
        let (offset, width) = self.locate(register);
        self.registers.write(offset, width, value.into());
    }

    /// Reads the device status.
    pub fn read_status(&self) -> Status {
        Status::from_bits_retain(self.read(STATUS) as u8)
    }

    /// Reads the device status, and writes it back with `bits` set.
    pub fn add_status(&self, bits: Status) {
        self.write(STATUS, (self.read_status() | bits).bits());
    }

    /// The numbers of the feature bits that the device offers.
    pub fn read_feature_bits(&self) -> Vec<u32> {
        let is_offered = |bit: &u32| {
            self.write(DEVICE_FEATURES_SELECT, bit / 32);
            self.read(DEVICE_FEATURES) >> (bit % 32) & 1 == 1
        };
        (0..64).filter(is_offered).collect()
    }

    /// Writes both words of the driver's features.
    pub fn write_features(&self, features: Features) {
        for word in 0..2_u32 {
            self.write(DRIVER_FEATURES_SELECT, word);
            self.write(DRIVER_FEATURES, (features.bits() >> (32 * word)) as u32);
        }
    }

    /// Initializes the device as far as `FEATURES_OK`, with `features` and `VERSION_1`.
    pub fn negotiate(&self, features: Features) {
        self.add_status(Status::ACKNOWLEDGE);
        self.add_status(Status::DRIVER);
        self.write_features(features | Features::VERSION_1);
        self.add_status(Status::FEATURES_OK);
        self.read_status();
    }

    /// Enables the selected queue, with its ring in `areas`.
    pub fn enable_queue_at(&self, areas: &QueueAreas) {
        self.write(QUEUE_SIZE, areas.size.get());
        let addresses = [areas.descriptors, areas.driver, areas.device];
        for (area, address) in addresses.into_iter().enumerate() {
            // Either half may come first, and `virtq` writes the low one first.
            for half in [1, 0] {
                let mmio_offset = mmio::QUEUE_DESC_LOW + 0x10 * area + 4 * half;
                let pci_offset = common::QUEUE_DESC + 8 * area + 4 * half;
                let value = (address.get() >> (32 * half)) as u32;
                self.write(Register(mmio_offset, pci_offset, Width::Word), value);
            }
        }
        self.write(QUEUE_READY, 1_u32);
    }

    /// Sends an available buffer notification for `queue`.
    pub fn notify(&self, queue: u16) {
        match self.function {
            // The emulated function has its notification area on the last page of the BAR.
            Some(_) => {
                let offset = self.registers.size() - 0x1000 + 4 * usize::from(queue);
                self.registers.write(offset, Width::Half, queue.into());
            }
            None => self.write_mmio(mmio::QUEUE_NOTIFY, queue.into()),
        }
    }

    /// Enables MSI-X, and maps each of `queues` to the vector whose number and data are its index.
    pub fn enable_msix(&self, queues: &[u16]) {
        let function = self.function();
        let read_byte = |offset| function.read_config(offset, Width::Byte) as u8;
        let mut offset = read_byte(header::CAPABILITY_LIST);
        while read_byte(offset) != capability::MSIX {
            offset = read_byte(offset + 1);
        }
        function.write_config(offset + msix::CONTROL, Width::Half, msix::ENABLE.into());
        self.add_status(Status::ACKNOWLEDGE);
        let table = function.bar(1).unwrap();
        for &queue in queues {
            let entry = usize::from(queue) * msix::ENTRY_SIZE;
            table.write(entry + msix::DATA, Width::Word, queue.into());
            table.write(entry + msix::DATA + 4, Width::Word, 0);
            self.write(QUEUE_SELECT, queue);
            self.registers.write(common::QUEUE_MSIX_VECTOR, Width::Half, queue.into());
            self.registers.read(common::QUEUE_MSIX_VECTOR, Width::Half);
        }
    }

    /// Reads `len` bytes of guest memory.
    pub fn read_memory(&self, address: DeviceAddress, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(address, &mut bytes).unwrap();
        bytes
    }

    /// Writes `bytes` to guest memory.
    pub fn write_memory(&self, address: u64, bytes: &[u8]) {
        self.memory.write(DeviceAddress::new(address), bytes).unwrap();
    }

    /// Writes descriptor `index` of `table`. `tail` is `flags` and `next` in a split ring, and `id` and
    /// `flags` in a packed one.
    pub fn write_descriptor(&self, table: u64, index: u16, address: u64, len: u32, tail: [u16; 2]) {
        let descriptor = table + 16 * u64::from(index);
        self.write_memory(descriptor, &address.to_le_bytes());
        self.write_memory(descriptor + 8, &len.to_le_bytes());
        self.write_memory(descriptor + 12, tail.map(u16::to_le_bytes).as_flattened());
    }

    /// Writes `head` to entry `index` of the available ring in `areas`, and sets `idx` past it.
    pub(super) fn publish_head_at(&self, areas: &QueueAreas, index: u16, head: u16) {
        let (available, slot) = (areas.driver.get(), index % areas.size.get());
        self.write_memory(available + 4 + 2 * u64::from(slot), &head.to_le_bytes());
        self.write_memory(available + 2, &(index + 1).to_le_bytes());
    }
}
