//! The `safe-mmio` backend, which sends the register accesses of `virtio-drivers` to emulated devices.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;

use virtq::transport::Registers;
use virtq::wire::Width;

use crate::fuzz::FuzzPort;

thread_local! {
    /// Each mapped port, by its first address.
    static PORTS: RefCell<BTreeMap<usize, Rc<FuzzPort>>> = const { RefCell::new(BTreeMap::new()) };
}

/// An allocation whose addresses stand for a port's registers. It is never read or written.
#[derive(Debug)]
pub(super) struct Mapping(Vec<MaybeUninit<u64>>);

impl Mapping {
    /// Returns the mapping, and the address of the first register.
    pub(super) fn new(port: FuzzPort) -> (Self, NonNull<u8>) {
        let mut addresses = Vec::with_capacity(port.size() / 8 + 1);
        let start = NonNull::new(addresses.as_mut_ptr()).expect("a Vec is never null").cast::<u8>();
        PORTS.with_borrow_mut(|ports| ports.insert(start.addr().get(), Rc::new(port)));
        (Self(addresses), start)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        _ = PORTS.try_with(|ports| ports.borrow_mut().remove(&self.0.as_ptr().addr()));
    }
}

/// Returns the port that is mapped at `address`, and the offset in it.
fn find_port(address: usize) -> (Rc<FuzzPort>, usize) {
    let found = PORTS.with_borrow(|ports| {
        let (start, port) = ports.range(..=address).next_back()?;
        (address - start < port.size()).then(|| (Rc::clone(port), address - start))
    });
    found.unwrap_or_else(|| {
        panic!("no EmulatedTransport of this thread has a register at {address:#x}")
    })
}

fn read<T>(register: *const T) -> u32 {
    let (port, offset) = find_port(register.addr());
    port.read(offset, Width::for_field(size_of::<T>()))
}

fn write<T: Into<u32>>(register: *mut T, value: T) {
    let (port, offset) = find_port(register.addr());
    port.write(offset, Width::for_field(size_of::<T>()), value.into());
}

struct Backend;

safe_mmio::set_mmio_ops!(Backend);

// The models have no 64-bit access, which the standard does not allow. As in QEMU, it goes in halves.
impl safe_mmio::MmioOps for Backend {
    unsafe fn read_u8(register: *const u8) -> u8 {
        read(register) as u8
    }

    unsafe fn read_u16(register: *const u16) -> u16 {
        read(register) as u16
    }

    unsafe fn read_u32(register: *const u32) -> u32 {
        read(register)
    }

    unsafe fn read_u64(register: *const u64) -> u64 {
        let low = register.cast::<u32>();
        u64::from(read(low)) | u64::from(read(low.wrapping_add(1))) << 32
    }

    unsafe fn write_u8(register: *mut u8, value: u8) {
        write(register, value);
    }

    unsafe fn write_u16(register: *mut u16, value: u16) {
        write(register, value);
    }

    unsafe fn write_u32(register: *mut u32, value: u32) {
        write(register, value);
    }

    unsafe fn write_u64(register: *mut u64, value: u64) {
        let low = register.cast::<u32>();
        write(low, value as u32);
        write(low.wrapping_add(1), (value >> 32) as u32);
    }
}
