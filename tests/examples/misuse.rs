//! Mistakes that must not compile, each beside the right way.
//!
//! This file builds as it stands. With `--cfg misuse="NAME"` it gains one misuse, and the test
//! `misuse_does_not_compile` requires the error that the comment above it names.

#![allow(unexpected_cfgs, dead_code)]

use virtq::queue::{StandaloneQueue, Writable};
use virtq::wire::{Le16, Le32, blk};
use virtq::{Buffer, DeviceAddress, Error, Queue, wire_struct};

fn arithmetic(len: Le32) -> Le32 {
    // Fails with: error[E0369]: cannot add `Le32` to `Le32`
    #[cfg(misuse = "arithmetic")]
    let _ = len + Le32::new(1);
    // Fails with: error[E0369]: binary operation `<` cannot be applied to type `Le32`
    #[cfg(misuse = "comparison")]
    let _ = len < Le32::new(1);
    Le32::new(len.get() + 1)
}

fn assignment(header: &mut blk::Header) {
    // Fails with: error[E0308]: mismatched types: expected `Le32`, found `u32`
    #[cfg(misuse = "native-value")]
    let _ = blk::Header { type_: blk::Header::OUT, ..*header };
    // Fails with: error[E0277]: the trait bound `Le32: From<u32>` is not satisfied
    #[cfg(misuse = "conversion")]
    let _: Le32 = blk::Header::OUT.into();
    header.type_ = Le32::new(blk::Header::OUT);
}

wire_struct! {
    #[repr(C)]
    struct Right: size 8, align 4 { 0 => a: Le16, 2 => b: Le16, 4 => c: Le32, }
}

// Fails with: error[E0277]: `u32` has no fixed byte order
#[cfg(misuse = "native-field")]
wire_struct! {
    #[repr(C)]
    struct Native: size 8, align 4 { 0 => a: Le16, 2 => b: Le16, 4 => c: u32, }
}

// Fails with: error[E0277]: `Padded` has 2 total byte(s) of padding
#[cfg(misuse = "padding")]
wire_struct! {
    #[repr(C)]
    struct Padded: size 8, align 4 { 0 => a: Le16, 4 => c: Le32, }
}

// Fails with: the offset of `b` is not as stated
#[cfg(misuse = "offset")]
wire_struct! {
    #[repr(C)]
    struct Shifted: size 8, align 4 { 0 => a: Le16, 3 => b: Le16, 4 => c: Le32, }
}

fn address(buffer: &Buffer) -> DeviceAddress {
    // Fails with: error[E0308]: mismatched types: expected `u64`, found `*const u8`
    #[cfg(misuse = "pointer")]
    let _ = DeviceAddress::new(buffer.as_ptr());
    // Fails with: DeviceAddress: From<*const u8>` is not satisfied
    #[cfg(misuse = "pointer-into")]
    let _: DeviceAddress = buffer.as_ptr().into();
    // Fails with: error[E0133]: call to unsafe function `RawSpan::new`
    #[cfg(misuse = "raw-span")]
    let _ = virtq::dma::RawSpan::new(DeviceAddress::new(buffer.as_ptr() as u64), 1);
    buffer.address()
}

fn in_flight(queue: &mut Queue<Writable>, buffer: Buffer) -> Result<Option<u8>, Error> {
    queue.submit(Writable(buffer))?;
    // Fails with: error[E0382]: borrow of moved value: `buffer`
    #[cfg(misuse = "in-flight")]
    let _byte = buffer[0];
    Ok(queue.pop()?.map(|done| done.request.0[0]))
}

fn borrowed(queue: &mut Queue<Writable>, buffer: Buffer) -> Result<u8, Error> {
    let first = &buffer[0];
    let copy = *first;
    queue.submit(Writable(buffer))?;
    // Fails with: error[E0505]: cannot move out of `buffer` because it is borrowed
    #[cfg(misuse = "kept-borrow")]
    let _byte = *first;
    Ok(copy)
}

fn kick(queue: &mut StandaloneQueue<Writable>, write_register: impl FnOnce(u32)) {
    // Fails with: error[E0596]: cannot borrow data in dereference of `StandaloneQueue
    #[cfg(misuse = "kick-without-transport")]
    Queue::<Writable>::kick(queue);
    queue.kick(|notification| write_register(notification.bits()));
}

fn main() {}
