//! One emulated device on a machine, and the models that tests run it on.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use virtq::pci::Message;
use virtq::wire::QueueIndex;
use virtq::{AnyTransport, DeviceAddress, Features, Halt, Options, Wait, device};
use virtq_emu::guest::{Port, Threading};
use virtq_emu::transport::Interrupt;
use virtq_emu::{Attached, Device, Interface, Machine, Model, Personality};

use crate::{Task, ring_features};

/// A stepped device that takes this many steps without an interrupt has hung.
const MAX_STEPS: u32 = 1000;
/// A future that is polled this many times has livelocked.
const MAX_POLLS: u32 = 100_000;

/// A machine with one device.
pub struct Fixture<D> {
    /// The machine, whose platform allocates the driver's memory.
    pub machine: Machine,
    /// The host side of the device.
    pub device: Attached<D>,
    /// One message for each MSI-X vector. It is empty unless MSI-X is in use.
    messages: Vec<Message>,
}

impl<D: Device> Fixture<D> {
    /// Attaches `device` to a stepped machine with 2 MiB of memory above 4 GiB.
    pub fn new(device: D, model: Model) -> Self {
        let ram = (DeviceAddress::new(1 << 32), 2 << 20);
        Self::with_machine(Machine::with_memory(&[ram], Threading::Stepped).unwrap(), device, model)
    }

    /// As [`Fixture::new`], on modern virtio-mmio.
    pub fn mmio(device: D) -> Self {
        Self::new(device, Model::new(Interface::Mmio))
    }

    /// Attaches `device` to `machine`.
    pub fn with_machine(machine: Machine, device: D, model: Model) -> Self {
        // The output of a failing test then names the model.
        println!("{model:?}");
        Self { device: machine.attach(device, model), machine, messages: Vec::new() }
    }

    /// Makes [`Fixture::transport`] enable every MSI-X vector of a PCI device.
    pub fn with_msix(mut self) -> Self {
        // SAFETY: the device is given no memory.
        let vector_count = unsafe { self.device.pci_function() }.function().unwrap().msix_vectors();
        self.messages.extend((0..vector_count).map(|vector| Message::x86(0, 0x40 + vector as u8)));
        self
    }

    /// Resets the device, and returns a new transport for it.
    pub fn transport(&self) -> AnyTransport<Port, Port> {
        match self.messages.is_empty() {
            true => self.device.transport(),
            false => self.device.msix_transport(&self.messages).unwrap().into(),
        }
    }

    /// Steps the device often enough for a late one to complete every request.
    pub fn settle(&self) {
        (0..40).for_each(|_| _ = self.device.step());
    }

    /// A wait that steps the device until it interrupts, and panics if it never does.
    pub fn halt(&self) -> impl Wait {
        Halt(|| {
            let is_raised = (0..MAX_STEPS).any(|_| self.device.wait_for_interrupt(Duration::ZERO));
            assert!(is_raised, "no interrupt in {MAX_STEPS} steps");
        })
    }

    /// Installs one handler for each vector, so that an interrupt wakes only its own queue's task.
    pub fn route_interrupts(&self, driver: &device::Device) {
        let (interrupts, messages) = (driver.interrupts(), self.messages.clone());
        self.device.on_interrupt(move |interrupt| {
            let vector =
                messages.iter().position(|&message| interrupt == Interrupt::Message(message));
            match (interrupt, vector) {
                (Interrupt::Queue(queue), _) => interrupts.handle_queue(queue),
                // The assignment of vectors that `Pci::probe_msix` documents.
                (_, Some(0)) => interrupts.handle_config(),
                (_, Some(vector)) if vector + 1 < messages.len() => {
                    interrupts.handle_queue(QueueIndex(vector as u16 - 1));
                }
                _ => _ = interrupts.handle(),
            }
        });
    }

    /// Runs `future`. The device is stepped while it is pending, and it is polled only when woken.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let (task, mut future) = (Task::default(), pin!(future));
        for _ in 0..MAX_POLLS {
            if let Poll::Ready(value) = task.poll(future.as_mut()) {
                return value;
            }
            self.step_until_woken(&task);
        }
        panic!("the future is pending after {MAX_POLLS} polls");
    }

    fn step_until_woken(&self, task: &Task) {
        let is_woken = (0..MAX_STEPS).any(|_| {
            self.device.step();
            task.is_woken()
        });
        assert!(is_woken, "the task was not woken in {MAX_STEPS} steps");
    }
}

/// Installs one handler for all of a device's interrupts, as for an interrupt line.
pub fn connect_interrupt<D: Device>(device: &Attached<D>, driver: &device::Device) {
    let interrupts = driver.interrupts();
    device.on_interrupt(move |_| _ = interrupts.handle());
}

/// Every interface and ring format, with and without `EVENT_IDX` and `IN_ORDER`.
pub fn models() -> Vec<Model> {
    let mut models = Vec::new();
    for interface in Interface::ALL {
        let formats = [Features::RING_PACKED, Features::empty()];
        for masked in formats.into_iter().take(if interface.is_legacy() { 1 } else { 2 }) {
            let model = Model::new(interface).without(masked);
            models.extend([model.clone().without(Features::EVENT_IDX | Features::IN_ORDER), model]);
        }
    }
    models
}

/// Runs `test` on a new device of each of [`models`], without quirks and with all of them, and asserts
/// that the driver violated no rule.
pub fn for_each_model<D: Device>(create_device: impl Fn() -> D, test: impl Fn(&Fixture<D>)) {
    // One instance for each device type, and not one for each test.
    fn run<D: Device>(create_device: &dyn Fn() -> D, test: &dyn Fn(&Fixture<D>)) {
        for (seed, model) in (0..).zip(models()) {
            for personality in [Personality::default(), Personality::awkward(seed)] {
                let fixture = Fixture::new(create_device(), model.clone().personality(personality));
                test(&fixture);
                fixture.device.assert_no_violations();
            }
        }
    }
    run(&create_device, &test);
}

/// Options that negotiate each of [`ring_features`] with a device that offers them all.
pub fn ring_options() -> impl Iterator<Item = Options> {
    let all = ring_features().collect::<Features>();
    ring_features().map(move |features| {
        // The output of a failing test then names the combination.
        println!("{features:?}");
        Options::new().without(all - features)
    })
}

/// `len` pseudorandom bytes that depend only on `seed`.
pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
