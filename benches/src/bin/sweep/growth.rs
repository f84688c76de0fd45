//! What a unit of work costs in the usual case and in an extreme one.

use std::hint::black_box;
use std::iter;
use std::task::{Context, Poll, Waker};

use futures_util::stream::{FuturesUnordered, StreamExt};
use virtq::blk::{Request, Scattered};
use virtq::dma::{AddressSpace, Bounce};
use virtq::net::NetOptions;
use virtq::transport::Registers;
use virtq::wire::Width;
use virtq::{Blk, Buffer, Features, Mmio, Net, Options, Pool, Spin};
use virtq_emu::faults::Quirk;
use virtq_emu::guest::Port;
use virtq_emu::{BlkDevice, Interface, Machine, Model, NetDevice};

use crate::Job;
use crate::fixture::{Fixture, unchecked_model};

/// A job, and how many units it does.
type Case = (Job, usize);

pub struct Row {
    pub name: &'static str,
    /// The usual case, and the extreme one.
    pub cases: fn() -> [Case; 2],
}

fn checked_model() -> Model {
    Model::new(Interface::Mmio)
}

fn split(model: Model) -> Model {
    model.without(Features::RING_PACKED | Features::IN_ORDER)
}

pub fn rows() -> Vec<Row> {
    let row = |name, cases| Row { name, cases };
    vec![
        row("a frame: queue of 128, of 2", || [128, 2].map(loop_frames)),
        row("a read: full packed queue of 128, of 32768", || {
            [128, 32768].map(|size| read_at_depth(unchecked_model(), size, size, 512))
        }),
        row("a read: full split queue of 128, of 32768", || {
            [128, 32768].map(|size| read_at_depth(split(unchecked_model()), size, size, 512))
        }),
        row("a read: checker off, on", || {
            [unchecked_model(), checked_model()].map(|model| read_at_depth(model, 128, 32, 512))
        }),
        row("a checked read: full queue of 128, of 32768", || {
            [128, 32768].map(|size| read_at_depth(split(checked_model()), size, size, 512))
        }),
        row("a checked read: alone in a queue of 128, of 32768", || {
            [128, 32768].map(|size| read_at_depth(split(checked_model()), size, 1, 512))
        }),
        row("a reordered read: full queue of 128, of 32768", || {
            [128, 32768].map(|size| {
                read_at_depth(split(checked_model()).personality(Quirk::Reorder), size, size, 512)
            })
        }),
        row("a read: before any split request, after one", || [false, true].map(read_after_split)),
        row("a segment: chain of 13, of 128", || {
            [read_scattered(13, unchecked_model(), 0), read_scattered(128, unchecked_model(), 0)]
        }),
        row("a segment: chain of 128, of 1280", || {
            [read_scattered(128, unchecked_model(), 0), read_scattered(1280, unchecked_model(), 0)]
        }),
        row("a checked segment: chain of 13, of 128", || {
            [read_scattered(13, checked_model(), 0), read_scattered(128, checked_model(), 0)]
        }),
        row("a segment, sent in fours: chain of 128, of 1280", || {
            [read_scattered(128, unchecked_model(), 4), read_scattered(1280, unchecked_model(), 4)]
        }),
        row("a 4 KiB read: direct, bounced", || read_direct_and_bounced(4096)),
        row("a 1 MiB read: direct, bounced", || read_direct_and_bounced(1 << 20)),
        row("a buffer: pool with 10 holes, with 10000", || [10, 10_000].map(allocate_fragmented)),
        row("an async read: 1000 tasks, 10000", || {
            [1000, 10_000].map(|count| read_in_tasks(count, count))
        }),
        row("an async read: 2 tasks, 2 after 10000", || {
            [2, 10_000].map(|peak| read_in_tasks(peak, 2))
        }),
    ]
}

fn loop_frames(size: u16) -> Case {
    let options = NetOptions::from(Options::new().queue_size(size));
    let mut fixture =
        Fixture::new(NetDevice::looped(), unchecked_model(), |transport, platform| {
            Net::with_options(transport, platform, options)
        });
    let mut frame = [0xff; 60];
    let job = move || {
        fixture.driver.tx.send(&frame, Spin).unwrap();
        assert_eq!(fixture.driver.rx.receive(&mut frame, Spin), Ok(60));
    };
    (Box::new(job), 1)
}

fn create_disk<P: virtq::blk::Payload>(
    device: BlkDevice,
    model: Model,
    size: u16,
) -> Fixture<Blk<P>, BlkDevice> {
    Fixture::new(device, model, |transport, platform| {
        Blk::with_options(transport, platform, Options::new().queue_size(size))
    })
}

fn read_at_depth(model: Model, size: u16, depth: u16, bytes: usize) -> Case {
    read_batches(create_disk(BlkDevice::in_memory(bytes), model, size), depth.into(), bytes)
}

/// Reads `depth` at once.
fn read_batches(mut fixture: Fixture<Blk, BlkDevice>, depth: usize, bytes: usize) -> Case {
    let buffer = || Buffer::new(fixture.driver.device().platform(), bytes).unwrap();
    let mut idle: Vec<_> = iter::repeat_with(buffer).take(depth).collect();
    let job = move || {
        fixture
            .driver
            .submit_all(&mut idle.drain(..).map(|buffer| Request::read(0, buffer)))
            .unwrap();
        fixture.driver.kick();
        fixture.poll(|disk| {
            disk.reap(depth, |done| {
                idle.push(done.result.map(|()| done.request.payload).unwrap())
            })?;
            Ok((idle.len() == depth).then_some(()))
        });
    };
    (Box::new(job), depth)
}

fn read_after_split(has_split: bool) -> Case {
    let mut fixture =
        create_disk(BlkDevice::in_memory(4096).with_segment_limits(1, 512), unchecked_model(), 128);
    if has_split {
        fixture
            .driver
            .submit(Request::read(0, Buffer::new(&fixture.platform, 4096).unwrap()))
            .unwrap();
        fixture.driver.kick();
        fixture.poll(Blk::pop).result.unwrap();
    }
    read_batches(fixture, 32, 512)
}

/// One request of `sectors` sectors, each in a buffer of its own, on a disk that accepts `max_segments` in one.
fn read_scattered(sectors: usize, model: Model, max_segments: u32) -> Case {
    let device = BlkDevice::in_memory(512 * sectors).with_segment_limits(max_segments, 0);
    let mut fixture = create_disk(device, model, (sectors as u16 + 2).next_power_of_two());
    let sector = || Buffer::new(&fixture.platform, 512).unwrap();
    let rest: Vec<_> = (1..sectors).map(|_| sector()).collect();
    let mut idle = Some(Scattered { first: sector(), rest });
    let job = move || {
        let done = fixture.driver.call(Request::read(0, idle.take().unwrap()), Spin).unwrap();
        idle = Some(done.result.map(|()| done.request.payload).unwrap());
    };
    (Box::new(job), sectors)
}

fn read_direct_and_bounced(bytes: usize) -> [Case; 2] {
    let device = || BlkDevice::in_memory(bytes);
    let bounced = |transport, platform| Blk::new(transport, Bounce(platform));
    [
        Fixture::new(device(), unchecked_model(), Blk::new),
        Fixture::new(device(), unchecked_model(), bounced),
    ]
    .map(|fixture| read_batches(fixture, 1, bytes))
}

/// Makes and drops a buffer that fits none of the holes.
fn allocate_fragmented(holes: usize) -> Case {
    static POOLS: [Pool<{ 16 << 20 }>; 2] = [Pool::new(), Pool::new()];
    // SAFETY: no device is given this platform.
    let platform = unsafe { POOLS[usize::from(holes > 10)].identity_mapped() };
    let small = || Buffer::new(&platform, 256).unwrap();
    let (kept, freed): (Vec<_>, Vec<_>) = (0..holes).map(|_| (small(), small())).unzip();
    drop(freed);
    let job = move || {
        black_box((&kept, Buffer::new(&platform, 4096).unwrap()));
    };
    (Box::new(job), 1)
}

/// Registers through which a driver's waits do not step the device, so that its tasks sleep.
struct Unstepped(Port);

// SAFETY: every access is the port's.
unsafe impl Registers for Unstepped {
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

/// Runs `peak` reads at once, and from then on `count`.
fn read_in_tasks(peak: usize, count: usize) -> Case {
    let machine = Machine::new();
    let device = machine.attach(BlkDevice::in_memory(512), unchecked_model());
    // SAFETY: the registers go to a driver of ours.
    let transport = Mmio::new(Unstepped(unsafe { device.registers() })).unwrap().unwrap();
    let disk = Blk::new(transport, machine.platform()).unwrap();
    let interrupts = disk.device().interrupts();
    device.on_interrupt(move |_| _ = interrupts.handle());
    let run = move |count: usize| {
        let read = |_| async { disk.read_async(0, &mut [0; 512]).await };
        let mut reads: FuturesUnordered<_> = (0..count).map(read).collect();
        loop {
            match reads.poll_next_unpin(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Some(outcome)) => outcome.unwrap(),
                Poll::Ready(None) => break,
                Poll::Pending => _ = device.step(),
            }
        }
    };
    run(peak);
    (Box::new(move || run(count)), count)
}
