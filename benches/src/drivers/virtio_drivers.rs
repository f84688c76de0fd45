//! The `virtio-drivers` crate.

use std::cell::RefCell;
use std::hint::black_box;
use std::ptr::NonNull;

use virtio_drivers::queue::VirtQueue;
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus, Transport};
use virtio_drivers::{BufferDirection, Error, Hal, PAGE_SIZE, PhysAddr};
use virtq::Features;
use virtq::wire::QueueAreas;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Addresses, Driver, areas, consume_at};
use crate::ram::{Ram, pointer};
use crate::work::{Shape, Work};

const SIZE: usize = 256;

pub struct VirtioDrivers<S> {
    queue: Box<VirtQueue<Identity, SIZE>>,
    areas: QueueAreas,
    buffers: Addresses,
    /// The crate wants a request's buffers again when it completes.
    by_token: [(u64, S); SIZE],
    touch: bool,
}

impl<S: Shape> VirtioDrivers<S> {
    pub fn new(ram: &Ram, work: &Work) -> Self {
        let mut transport = Recorder([0; 3]);
        let queue = with_ram(ram, || {
            VirtQueue::new(
                &mut transport,
                0,
                work.has(Features::INDIRECT_DESC),
                work.has(Features::EVENT_IDX),
                false,
            )
        });
        Self {
            queue: Box::new(queue.unwrap()),
            areas: areas(SIZE as u16, transport.0),
            buffers: Addresses::new(ram, work),
            by_token: [(0, S::nth(0)); SIZE],
            touch: work.touch,
        }
    }
}

/// Calls `action` with a request's readable and writable slices.
///
/// # Safety
///
/// The buffer at `address` is not in flight.
#[inline(always)]
unsafe fn with_slices<T>(
    (mut address, shape): (u64, impl Shape),
    action: impl for<'a> FnOnce(&'a [&'a [u8]], &'a mut [&'a mut [u8]]) -> T,
) -> T {
    let (mut inputs, mut outputs): ([&[u8]; 2], [&mut [u8]; 2]) = Default::default();
    let (mut readable, mut writable) = (0, 0);
    shape.parts(|len, is_writable| {
        // SAFETY: the parts of a buffer do not overlap, and the caller rules out the device.
        let slice = unsafe { std::slice::from_raw_parts_mut(pointer(address), len) };
        address += len as u64;
        if is_writable {
            outputs[writable] = slice;
            writable += 1;
        } else {
            inputs[readable] = slice;
            readable += 1;
        }
    });
    action(&inputs[..readable], &mut outputs[..writable])
}

impl<S: Shape> Driver for VirtioDrivers<S> {
    fn areas(&self) -> QueueAreas {
        self.areas
    }

    #[inline(never)]
    fn offer(&mut self, count: usize) {
        for _ in 0..count {
            let (number, address) = self.buffers.take();
            let request = (address, S::nth(number));
            // SAFETY: the buffer is idle, and is left alone until it completes.
            let token =
                unsafe { with_slices(request, |inputs, outputs| self.queue.add(inputs, outputs)) };
            self.by_token[usize::from(token.unwrap()) % SIZE] = request;
        }
        black_box(self.queue.should_notify());
    }

    #[inline(never)]
    fn collect(&mut self) -> usize {
        let mut count = 0;
        while let Some(token) = self.queue.peek_used() {
            let request = self.by_token[usize::from(token) % SIZE];
            // SAFETY: these are the buffers that the token was given for, and they have completed.
            unsafe {
                with_slices(request, |inputs, outputs| self.queue.pop_used(token, inputs, outputs))
                    .unwrap();
                if self.touch {
                    consume_at(request.0);
                }
            }
            count += 1;
        }
        count
    }
}

thread_local! {
    /// The crate's `Hal` has no `self`.
    static RAM: RefCell<Option<Ram>> = const { RefCell::new(None) };
}

/// Makes a driver whose rings come from `ram`.
pub fn with_ram<T>(ram: &Ram, make: impl FnOnce() -> T) -> T {
    RAM.set(Some(ram.clone()));
    let made = make();
    RAM.set(None);
    made
}

/// The contestant's name, which shows whether its time includes a copy of the payload.
pub fn peer_name(copies: bool) -> &'static str {
    if copies { "virtio-drivers + memcpy" } else { "virtio-drivers" }
}

pub struct Identity;

// SAFETY: `Ram` gives zeroed memory once, at addresses that devices share.
unsafe impl Hal for Identity {
    fn dma_alloc(pages: usize, _: BufferDirection, _: bool) -> (PhysAddr, NonNull<u8>) {
        let address =
            RAM.with_borrow(|ram| ram.as_ref().unwrap().take(pages * PAGE_SIZE, PAGE_SIZE));
        (address, NonNull::new(pointer(address)).unwrap())
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize, _: bool) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(pointer(address)).unwrap()
    }

    #[inline(always)]
    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection, _: bool) -> PhysAddr {
        buffer.expose_provenance().get() as u64
    }

    #[inline(always)]
    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection, _: bool) {}
}

/// A transport that only notes where the queue is.
struct Recorder([u64; 3]);

impl Transport for Recorder {
    fn queue_set(
        &mut self,
        _: u16,
        _: u32,
        descriptors: PhysAddr,
        driver: PhysAddr,
        device: PhysAddr,
    ) {
        self.0 = [descriptors, driver, device];
    }
    fn max_queue_size(&mut self, _: u16) -> u32 {
        SIZE as u32
    }
    fn device_type(&self) -> DeviceType {
        DeviceType::Block
    }
    fn read_device_features(&mut self) -> u64 {
        0
    }
    fn write_driver_features(&mut self, _: u64) {}
    fn notify(&mut self, _: u16) {}
    fn get_status(&self) -> DeviceStatus {
        DeviceStatus::empty()
    }
    fn set_status(&mut self, _: DeviceStatus) {}
    fn set_guest_page_size(&mut self, _: u32) {}
    fn requires_legacy_layout(&self) -> bool {
        false
    }
    fn queue_unset(&mut self, _: u16) {}
    fn queue_used(&mut self, _: u16) -> bool {
        false
    }
    fn ack_interrupt(&mut self) -> InterruptStatus {
        InterruptStatus::empty()
    }
    fn read_config_generation(&self) -> u32 {
        0
    }
    fn read_config_space<T: FromBytes + IntoBytes>(&self, _: usize) -> Result<T, Error> {
        Err(Error::ConfigSpaceMissing)
    }
    fn write_config_space<T: IntoBytes + Immutable>(
        &mut self,
        _: usize,
        _: T,
    ) -> Result<(), Error> {
        Err(Error::ConfigSpaceMissing)
    }
}
