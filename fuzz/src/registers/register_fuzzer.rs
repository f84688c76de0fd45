//! A driver that initialises a device in any order, and makes any register access.

use std::sync::Arc;

use virtq::dma::AddressSpace;
use virtq::pci::Message;
use virtq::transport::{Doorbell, Registers};
use virtq::wire::{Notification, QueueIndex, RingFormat, RingLayout, Status, Width};
use virtq::{AnyTransport, DeviceAddress, Features, Mmio, Options, Pci, Transport};
use virtq_emu::fuzz::{self, FuzzInput, MutatingDevice};
use virtq_emu::guest::{PciFunction, Port, Threading};
use virtq_emu::{Attached, Device, Interface, Machine, rules};

use super::context::DriverContext;
use super::target::DeviceTarget;
use crate::guest::{self, Guest};
use crate::mock_driver::{ChainLayout, MockDriver};
use crate::ring::Ring;

const RAM_LEN: usize = 1 << 20;

/// Fuzzes the register model of `target`'s device, and checks that our driver can use it afterwards.
pub fn fuzz_registers<T: DeviceTarget>(target: T, input: &mut FuzzInput<'_>) {
    // `DriverHarness` has no memory where `MockDriver` puts its ring, and rejects violations.
    let regions = [(DeviceAddress::new(guest::START), RAM_LEN)];
    let machine = Machine::with_memory(&regions, Threading::Stepped).expect("the host has 1 MiB");
    let interface = input.choose(&Interface::ALL);
    let model = MutatingDevice::new(target.new_model(), Vec::new());
    let device = machine.attach(model, input.choose_model(interface, FuzzInput::MIN_QUEUE_SIZE));
    // SAFETY: the memory is written only while no driver holds any of it.
    let guest = Guest::new(unsafe { machine.memory() });
    RegisterFuzzer::new(&device, interface, &guest, input).run(&device, input);
    let violation_count = device.violations().len();
    assert!(violation_count <= 4 * rules::ALL.len(), "{violation_count} violations were kept");

    let transport = device.transport();
    device.with(|device| device.model = target.new_model());
    let context = DriverContext::without_harness(&device);
    let result = target.new_driver(transport, machine.platform(), Options::new().queue_size(16));
    if let Some(driver) = context.check(result) {
        target.run_operations(driver, &context, &mut FuzzInput::new(&[0]));
    }
    fuzz::assert_no_leaks(&machine, RAM_LEN);
}

/// Lets a transport, which makes valid accesses, share a port with arbitrary ones.
struct SharedPort(Arc<Port>);

// SAFETY: each access goes to the one port inside.
unsafe impl Registers for SharedPort {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        self.0.read(offset, width)
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        self.0.write(offset, width, value);
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        self.0.reaches(space)
    }
}

struct RegisterFuzzer<'a> {
    transport: AnyTransport<SharedPort, Port>,
    ports: Vec<Arc<Port>>,
    function: Option<PciFunction>,
    guest: &'a Guest,
    features: Features,
    /// The queue that was enabled last.
    queue: Option<(QueueIndex, Doorbell, Ring<'a>, MockDriver)>,
}

impl<'a> RegisterFuzzer<'a> {
    fn new<D: Device>(
        device: &Attached<D>,
        interface: Interface,
        guest: &'a Guest,
        input: &mut FuzzInput<'_>,
    ) -> Self {
        // SAFETY: no driver holds any of the machine's memory, and the model writes no message to it.
        let (transport, ports, function) = unsafe {
            if interface.is_pci() {
                let function = device.pci_function();
                let messages = [Message::x86(0, 0x40), Message::x86(0, 0x41)];
                let messages = &messages[..input.choose_index(3)];
                let pci = Pci::probe_msix(function.function().unwrap(), &function, messages);
                let bars = (0..6).filter_map(|index| function.bar(index)).map(Arc::new).collect();
                (pci.unwrap().unwrap().into(), bars, Some(function))
            } else {
                let port = Arc::new(device.registers());
                let mmio = Mmio::new(SharedPort(Arc::clone(&port)));
                (mmio.unwrap().unwrap().into(), vec![port], None)
            }
        };
        Self { transport, ports, function, guest, features: Features::empty(), queue: None }
    }

    fn run<D: Device>(mut self, device: &Attached<D>, input: &mut FuzzInput<'_>) {
        while let Some(step) = input.next_u8() {
            let argument = step >> 4;
            match step & 15 {
                0 | 1 => self.initialize_device(argument, input),
                2..=4 => self.offer_request(input),
                5 => self.kick(),
                6 | 7 => _ = device.step(),
                8 => self.transport.set_status(Status::from_bits_retain(input.read())),
                9 => self.transport.start_queue_reset(QueueIndex(argument.into())),
                10 if argument == 0 => _ = device.report(),
                10 => _ = self.transport.acknowledge(),
                11 => self.enable_queue(QueueIndex(argument.into()), input),
                _ => self.access_register(argument, input),
            }
        }
    }

    /// Each bit of `skipped_steps` leaves out one step of §3.1.1.
    fn initialize_device(&mut self, skipped_steps: u8, input: &mut FuzzInput<'_>) {
        let is_included = |step: u8| skipped_steps >> step & 1 == 0;
        let mut status = Status::ACKNOWLEDGE | Status::DRIVER;
        if is_included(0) {
            self.transport.set_status(Status::empty());
            self.guest.clear();
            self.transport.set_status(status);
        }
        self.features = self.transport.offered_features();
        self.transport.accept_features(self.features);
        if is_included(1) && !self.transport.is_legacy() {
            status |= Status::FEATURES_OK;
            self.transport.set_status(status);
        }
        if is_included(2) {
            self.enable_queue(QueueIndex(0), input);
        }
        if is_included(3) {
            self.transport.set_status(status | Status::DRIVER_OK);
        }
    }

    fn enable_queue(&mut self, index: QueueIndex, input: &mut FuzzInput<'_>) {
        let entry_count = input.choose(&[4, 8, 16, 1, 3]);
        let mut areas = guest::lay_out_queue(RingFormat::from_features(self.features), entry_count);
        if self.transport.is_legacy() {
            let size = areas.size;
            let layout = RingLayout::legacy(size, RingLayout::LEGACY_PAGE_SIZE);
            areas = layout.to_areas(DeviceAddress::new(guest::START), size);
        }
        // SAFETY: no driver holds any of the machine's memory.
        if let Ok(doorbell) = unsafe { self.transport.enable_queue(index, &areas) } {
            let ring = Ring::new(&self.guest.ram, &areas, self.features);
            let driver = MockDriver::new(&ring);
            self.queue = Some((index, doorbell, ring, driver));
        }
    }

    /// Offers a chain whose first bytes come from `input`. It may reuse descriptors that are in flight.
    fn offer_request(&mut self, input: &mut FuzzInput<'_>) {
        let Some((_, _, ring, driver)) = &mut self.queue else { return };
        let mut layout = ChainLayout::new(input, ring.features);
        layout.resize(|| input.choose(&[16, 1, 512, 0, 4, 8, 12, 24, 44, 513, 528]));
        if !driver.can_offer(ring, &layout) {
            (0..ring.size as u16).for_each(|id| driver.free_chain(id));
        }
        if driver.can_offer(ring, &layout) {
            driver.offer(ring, &layout);
        }
        for _ in 0..input.choose_index(4) {
            let address = layout.buffers()[0].address + 4 * input.choose_index(12) as u64;
            ring.write_u32(address, input.perturb(0) as u32);
        }
        match usize::from(input.read_u8()) {
            index @ 0xe0.. if !driver.descriptors.is_empty() => {
                ring.mutate_descriptor(driver.descriptors[index % driver.descriptors.len()], input);
            }
            0xc0.. => {}
            _ => self.kick(),
        }
    }

    fn kick(&self) {
        if let Some((queue, doorbell, ring, driver)) = &self.queue {
            let has_data = ring.features.contains(Features::NOTIFICATION_DATA);
            let next_off_wrap = has_data.then(|| ring.encode_position(driver.position));
            self.transport.notify(*doorbell, Notification { queue: *queue, next_off_wrap });
        }
    }

    /// The bits of `kind` select the width, a read or a write, and PCI configuration space.
    fn access_register(&self, kind: u8, input: &mut FuzzInput<'_>) {
        let width = [Width::Word, Width::Word, Width::Half, Width::Byte][usize::from(kind & 3)];
        let (selector, offset): (u8, u8) = input.read();
        let value = (kind & 4 != 0).then(|| input.perturb(0) as u32);
        match (self.function.as_ref().filter(|_| kind & 8 != 0), value) {
            (Some(function), Some(value)) => function.write_config(offset, width, value),
            (Some(function), None) => _ = function.read_config(offset, width),
            (None, _) => {
                let port = &self.ports[usize::from(selector & 3) % self.ports.len()];
                // Structures start at multiples of 256 bytes. The last choice is past the end.
                let base = usize::from(selector >> 2) * 0x100 % (port.size() + 0x100);
                match value {
                    Some(value) => port.write(base + usize::from(offset), width, value),
                    None => _ = port.read(base + usize::from(offset), width),
                }
            }
        }
    }
}
