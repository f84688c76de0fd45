//! Takes the shipped driver through a queue's life, for `cargo xtask codegen` to trace.
//!
//! It is built for a kernel's target and run as a Linux process. Plain memory stands in for the
//! device's registers, and calls of [`mark`] tell the tracer where things are and what comes next.

#![cfg_attr(target_os = "none", no_std, no_main)]

#[cfg(target_os = "none")]
mod process;

use core::hint::black_box;
use core::mem::offset_of;
use core::ptr::NonNull;

use virtq::device::{Needs, Setup};
use virtq::dma::{Carveout, Region};
use virtq::queue::Writable;
use virtq::transport::{MmioRegion, Registers};
use virtq::wire::packed::{self, Position};
use virtq::wire::split::RingHeader;
use virtq::wire::{InterruptCause, QueueIndex, RingFormat, Width, mmio};
use virtq::{Buffer, DeviceAddress, DeviceType, Features, Mmio, Options, Pool, Queue};

const REGISTERS_LEN: usize = 0x200;
const SHARED_LEN: usize = 1024;

#[repr(align(4096))]
struct Aligned<const LEN: usize>([u8; LEN]);

static mut REGISTERS: Aligned<REGISTERS_LEN> = Aligned([0; _]);
static mut SHARED: Aligned<SHARED_LEN> = Aligned([0; _]);
static PRIVATE: Pool<8192> = Pool::new();

/// The tracer reads the arguments on entry. `name` is up to eight letters.
#[unsafe(no_mangle)]
extern "C" fn mark(name: u64, start: usize, len: usize) {
    black_box((name, start, len));
}

macro_rules! mark {
    ($name:literal) => {
        mark!($name, 0, 0)
    };
    ($name:literal, $start:expr, $len:expr) => {
        black_box(mark as extern "C" fn(u64, usize, usize))(
            const {
                u64::from_le_bytes(
                    *concat!($name, "\0\0\0\0\0\0\0").as_bytes().first_chunk().unwrap(),
                )
            },
            $start,
            $len,
        )
    };
}

fn registers() -> *mut u8 {
    (&raw mut REGISTERS).cast()
}

/// Writes a register or a word of the ring, as the device.
fn write_at<T>(address: usize, value: T) {
    // SAFETY: callers name aligned words of the two statics.
    unsafe { (address as *mut T).write_volatile(value) }
}

fn read_at<T>(address: usize) -> T {
    // SAFETY: as in `write_at`.
    unsafe { (address as *const T).read_volatile() }
}

fn register(offset: usize) -> usize {
    registers() as usize + offset
}

fn life_of_a_queue(platform: &Carveout, features: Features) -> Option<()> {
    let format = RingFormat::from_features(features);
    let is_hardware = features.contains(Features::ORDER_PLATFORM);
    mark!("queue", (format == RingFormat::Packed).into(), is_hardware.into());
    // One register serves both halves of the features, and the options decline the extra ones.
    let offered = (features.bits() | features.bits() >> 32) as u32;
    for (offset, value) in [
        (mmio::MAGIC_VALUE, mmio::MAGIC),
        (mmio::VERSION, mmio::MODERN),
        (mmio::DEVICE_ID, DeviceType::ENTROPY.0),
        (mmio::DEVICE_FEATURES, offered),
        (mmio::QUEUE_NUM_MAX, 2),
        (mmio::QUEUE_READY, 0),
        (mmio::INTERRUPT_STATUS, InterruptCause::QUEUE.bits().into()),
    ] {
        write_at(register(offset), value);
    }
    let request = Writable(Buffer::new(platform, 1).ok()?);

    mark!("greet");
    // SAFETY: the registers are plain memory, and there is no device.
    let transport = unsafe { Mmio::probe(registers(), REGISTERS_LEN) }.ok()??;
    let needs = Needs { device_type: DeviceType::ENTROPY, features, queues: 1 };
    let options = Options::new().without(!features);
    let mut setup = Setup::new(transport, platform.clone(), needs, options).ok()?;
    assert!(setup.device().features() == features);

    mark!("enable");
    let mut queue = Queue::new(&mut setup, QueueIndex(0)).ok()?;

    mark!("stand-in");
    let [descriptors, driver, device] =
        [mmio::QUEUE_DESC_LOW, mmio::QUEUE_DRIVER_LOW, mmio::QUEUE_DEVICE_LOW]
            .map(|low| read_at::<u64>(register(low)) as usize);
    let [descriptors_len, driver_len, device_len] = format.area_lens(queue.size());
    let (index, flags) = (offset_of!(RingHeader, idx), offset_of!(packed::Descriptor, flags));
    for (area, len) in [(driver, driver_len), (device, device_len)] {
        match format {
            RingFormat::Split => {
                [0, index, len - 2].iter().for_each(|offset| mark!("signal", area + offset, 2))
            }
            RingFormat::Packed => mark!("signal", area, len),
        }
    }
    if format == RingFormat::Packed {
        for address in (flags..descriptors_len).step_by(size_of::<packed::Descriptor>()) {
            mark!("signal", descriptors + address, 2);
        }
    }

    mark!("submit");
    queue.submit(request).ok()?;
    mark!("start");
    let handle = setup.finish().ok()?;
    mark!("decide");
    let kick = queue.prepare_kick()?;
    mark!("ring");
    handle.ring(kick);
    mark!("arm");
    assert!(!queue.arm());

    // The first request has id 0, so only its completion is left to write.
    mark!("stand-in");
    match format {
        RingFormat::Split => write_at(device + index, 1_u16),
        RingFormat::Packed => write_at(descriptors + flags, Position::START.used_flags().bits()),
    }
    let interrupts = handle.interrupts();

    mark!("handle");
    interrupts.handle();
    mark!("reap");
    let Writable(reply) = queue.pop().ok()??.request;
    black_box(*reply.first()?);
    // A device disables its queues when it is reset, and the driver waits for that.
    mark!("stand-in");
    write_at(register(mmio::QUEUE_READY), 0_u32);
    mark!("close");
    drop(queue);

    // Two invalid accesses that the tracer must report.
    mark!("torn");
    read_at::<u8>(driver);
    #[cfg(target_arch = "aarch64")]
    {
        mark!("indexed");
        // SAFETY: it writes one word of the registers.
        unsafe { core::arch::asm!("str wzr, [{}], #4", inout(reg) register(mmio::CONFIG) => _) };
    }
    mark!("stand-in");
    Some(())
}

/// Runs of neighbouring registers, which tempt a compiler to pair accesses or to step a pointer.
fn sweep() -> Option<()> {
    mark!("sweep");
    // SAFETY: the registers are plain memory, and there is no device.
    let registers = unsafe { MmioRegion::new(registers(), REGISTERS_LEN) }.ok()?;
    for width in [Width::Byte, Width::Half, Width::Word] {
        for offset in (mmio::CONFIG..mmio::CONFIG + black_box(8)).step_by(width.bytes()) {
            registers.write(offset, width, registers.read(offset, width));
        }
    }
    Some(())
}

fn probe() -> Option<()> {
    let pointer = NonNull::new(&raw mut SHARED)?.cast::<u8>();
    mark!("regs", register(0), REGISTERS_LEN);
    mark!("shared", pointer.as_ptr() as usize, SHARED_LEN);
    let start = Region { pointer, address: DeviceAddress::new(pointer.as_ptr() as u64) };
    // SAFETY: nothing else uses the region, and there is no device.
    let platform = unsafe { Carveout::new(PRIVATE.identity_mapped(), start, SHARED_LEN) }.ok()?;
    for format in [Features::VERSION_1, Features::VERSION_1 | Features::RING_PACKED] {
        // The event index changes which words are used, and no barrier.
        for extra in [Features::EVENT_IDX, Features::ORDER_PLATFORM] {
            life_of_a_queue(&platform, black_box(format | extra))?;
        }
    }
    sweep()
}

/// On the host it runs untraced, as it might under a debugger.
#[cfg(not(target_os = "none"))]
fn main() {
    probe().expect("the driver refused a step");
}
