//! Fuzzes `virtio-vsock` and `virtio-queue` with malformed rings.

#![no_main]

use virtio_vsock_fuzz::{create_generator, serve_queue};
use vm_memory::{GuestAddress, GuestMemoryMmap};

libfuzzer_sys::fuzz_target!(|input: (bool, &[u8])| {
    let (is_receive, bytes) = input;
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(1 << 32), 1 << 20)]).unwrap();
    let plan = create_generator(u16::from(!is_receive)).write_ring(bytes, &memory).unwrap();
    serve_queue(&memory, &plan);
    if let Err(failure) = plan.check_memory(&memory) {
        panic!("{failure}\n{}", plan.draw());
    }
});
