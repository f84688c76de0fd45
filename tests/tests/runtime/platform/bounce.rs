//! What a host can see, and what a guest can be shown, under `Bounce`.

use virtq::dma::Bounce;
use virtq::queue::{Chain, Readable, Request, Writable};
use virtq::wire::QueueIndex;
use virtq::{Blk, Buffer, Error, Options, Queue, Spin, wait};
use virtq_emu::Machine;
use virtq_tests::{EchoDevice, StubDisk, TrackingPlatform, start_setup};

fn read_shared(machine: &Machine, buffer_address: virtq::DeviceAddress) -> [u8; 64] {
    let mut bytes = [0; 64];
    // SAFETY: the stepped device is not running.
    unsafe { machine.memory() }.read(buffer_address, &mut bytes).unwrap();
    bytes
}

#[test]
fn bytes_of_a_writable_span_never_reach_shared_memory() {
    let machine = Machine::new();
    let (device, platform) =
        (machine.attach_mmio(EchoDevice), Bounce(TrackingPlatform::new(&machine)));
    let mut setup = start_setup(device.transport(), platform.clone(), Options::new());
    let mut queue = Queue::new(&mut setup, QueueIndex(0)).unwrap();
    setup.finish().unwrap();
    let [mut public, mut plaintext] = [64; 2].map(|len| Buffer::new(&platform, len).unwrap());
    public.fill(0x11);
    plaintext.fill(0x22);
    let addresses = [public.address(), plaintext.address()];
    queue.submit((Readable(public), Writable(plaintext))).unwrap();
    assert_eq!(addresses.map(|address| read_shared(&machine, address)), [[0x11; 64], [0xff; 64]]);
}

/// Names one buffer when it is submitted, and the other when it completes.
struct Switching {
    buffers: [Buffer; 2],
    is_submitted: std::rc::Rc<std::cell::Cell<bool>>,
}

impl Request for Switching {
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        chain.writable(self.buffers[usize::from(self.is_submitted.get())].span());
    }
}

#[test]
fn a_request_that_changes_its_buffer_sees_no_uninitialised_memory() {
    let machine = Machine::new();
    // This platform fills new shared memory with 0xa5.
    let (device, platform) =
        (machine.attach_mmio(EchoDevice), Bounce(TrackingPlatform::new(&machine)));
    let mut setup = start_setup(device.transport(), platform.clone(), Options::new());
    let mut queue = Queue::new(&mut setup, QueueIndex(0)).unwrap();
    setup.finish().unwrap();
    let (buffers, is_submitted) =
        ([64; 2].map(|len| Buffer::new(&platform, len).unwrap()), std::rc::Rc::default());
    queue.submit(Switching { buffers, is_submitted: std::rc::Rc::clone(&is_submitted) }).unwrap();
    is_submitted.set(true);
    queue.kick();
    let done = wait::block_on(&mut queue, Spin, Queue::pop).unwrap();
    assert_eq!(*done.request.buffers[1], [0; 64]);
}

#[test]
fn a_disk_that_writes_no_status_does_not_repeat_its_last_success() {
    let machine = Machine::new();
    let device = machine.attach_mmio(StubDisk::DEFAULT);
    let options = Options::new().queue_size(4);
    let mut disk: Blk =
        Blk::with_options(device.transport(), Bounce(machine.platform()), options).unwrap();
    (0..8).for_each(|_| disk.read(0, &mut [0; 512], Spin).unwrap());
    device.with(|disk| disk.status = None);
    assert_eq!(disk.read(0, &mut [0; 512], Spin), Err(Error::BadReply));
}
