//! A network device with its driver, on each transport and ring format.

use std::time::Instant;

use virtq::net::NetOptions;
use virtq::wire::net::MRG_RXBUF;
use virtq::{Error, Features, Net, Spin, Wait};
use virtq_emu::{Attached, Interface, Machine, Model, NetDevice};
use virtq_tests::{TIMEOUT, expire_after, halt_with_timeout, random_bytes, ring_features};

pub struct NetFixture {
    pub net: Net,
    pub device: Attached<NetDevice>,
}

impl NetFixture {
    pub fn new(host: NetDevice, model: Model, options: impl Into<NetOptions>) -> Self {
        Self::with_machine(&Machine::new(), host, model, options)
    }

    pub fn with_model(model: Model) -> Self {
        Self::new(NetDevice::new(), model, NetOptions::new())
    }

    pub fn with_machine(
        machine: &Machine,
        host: NetDevice,
        model: Model,
        options: impl Into<NetOptions>,
    ) -> Self {
        let device = machine.attach(host, model);
        let net = Net::with_options(device.transport(), machine.platform(), options).unwrap();
        Self { net, device }
    }

    pub fn inject(&self, frame: &[u8]) {
        self.device.with(|host| host.inject(frame)).unwrap();
    }

    pub fn receive(&mut self) -> Result<Vec<u8>, Error> {
        let mut frame = vec![0; 65553];
        let len = self.net.rx.receive(&mut frame, poll_limit())?;
        frame.truncate(len);
        Ok(frame)
    }

    pub fn take_sent(&mut self) -> Vec<Vec<u8>> {
        self.net.tx.flush(poll_limit()).unwrap();
        self.device.with(NetDevice::take_sent)
    }

    /// Sends and receives enough frames to go round each ring, and checks every byte.
    #[track_caller]
    pub fn exercise(&mut self, max_len: usize) {
        let frames = make_frames(80, max_len);
        for frame in &frames {
            self.net.tx.send(frame, poll_limit()).unwrap();
            self.inject(frame);
        }
        assert!(self.take_sent() == frames, "the frames that were sent differ");
        for frame in &frames {
            assert!(self.receive().unwrap() == *frame, "a frame of {} bytes differs", frame.len());
        }
        self.device.assert_no_violations();
    }
}

pub fn mmio() -> Model {
    Model::new(Interface::Mmio)
}

/// Each interface, ring format and framing, with merged buffers and without.
pub fn models() -> impl Iterator<Item = Model> {
    let all = ring_features().collect::<Features>();
    let rings = ring_features().filter(|item| item.contains(Features::VERSION_1));
    let modern = rings.map(move |features| mmio().without(all - features));
    let others = [
        Model::new(Interface::Pci),
        Model::new(Interface::Pci).without(Features::RING_PACKED),
        Model::new(Interface::LegacyMmio),
        Model::new(Interface::LegacyMmio).without(Features::ANY_LAYOUT),
        Model::new(Interface::LegacyPci),
        Model::new(Interface::LegacyPci).without(Features::ANY_LAYOUT | Features::EVENT_IDX),
    ];
    let models = modern.chain(others).flat_map(|item| [item.clone().without(MRG_RXBUF), item]);
    // A failing test shows its output, and so which model failed.
    models.inspect(|model| println!("{model:?}"))
}

/// A broadcast frame whose bytes differ for each seed.
pub fn make_frame(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = random_bytes(seed, len.max(14));
    bytes[..6].fill(0xff);
    bytes[12..14].copy_from_slice(&[0x88, 0xb5]);
    bytes.truncate(len);
    bytes
}

/// Frames of the minimum and the maximum length, those near the end of a buffer, and then any.
pub fn make_frames(count: usize, max_len: usize) -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(1);
    let edges = [14, max_len, 1518, 1519, 1530, 1531, 3048, 3049].map(|len| len.min(max_len));
    let lens = edges.into_iter().chain(std::iter::repeat_with(|| random.usize(14..=max_len)));
    lens.zip(0..count as u64).map(|(len, seed)| make_frame(seed, len)).collect()
}

/// Enough polls for a stepped device to finish its work.
pub fn poll_limit() -> impl Wait {
    expire_after(91)
}

/// Sleeps on the device's interrupt, so that a lost one fails the test.
pub fn halt(device: &Attached<NetDevice>) -> impl Wait {
    halt_with_timeout(device, TIMEOUT)
}

/// Connects the device's interrupt to the driver.
pub fn connect_interrupt(fixture: &NetFixture) {
    virtq_tests::connect_interrupt(&fixture.device, fixture.net.device());
}

/// Polls a threaded device, and leaves it a processor.
pub fn yielding_spin() -> impl Wait {
    let deadline = Instant::now() + TIMEOUT;
    Spin.until(move || {
        std::thread::yield_now();
        Instant::now() > deadline
    })
}
