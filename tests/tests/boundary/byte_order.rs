//! Byte order, judged by the bytes. Both halves share their conversions, so a wrong one cancels out
//! in any test that only passes a value through. These can fail only on a big-endian target.

use virtq::mem::AtomicAccess;
use virtq::queue::{Readable, Writable};
use virtq::transport::{MmioRegion, Registers};
use virtq::wire::{Le16, Le32, Le64, QueueIndex, Width};
use virtq::zerocopy::{FromBytes, IntoBytes};
use virtq::{Buffer, DeviceAddress, Features, Options};
use virtq_emu::Machine;
use virtq_emu::queue::{Outcome, Queue};
use virtq_tests::FakeTransport;

#[test]
fn endian_types_put_the_low_byte_first() {
    let bytes = [1, 2, 3, 4, 5, 6, 7, 8];
    assert_eq!(Le16::new(0x0201).as_bytes(), &bytes[..2]);
    assert_eq!(Le32::new(0x0403_0201).as_bytes(), &bytes[..4]);
    assert_eq!(Le64::new(0x0807_0605_0403_0201).as_bytes(), bytes);
    assert_eq!(Le16::read_from_bytes(&bytes[..2]).unwrap().get(), 0x0201);
    assert_eq!(Le32::read_from_bytes(&bytes[..4]).unwrap().get(), 0x0403_0201);
    assert_eq!(Le64::read_from_bytes(&bytes).unwrap().get(), 0x0807_0605_0403_0201);
}

#[test]
fn mapped_registers_are_little_endian() {
    let mut block = [0_u32; 2];
    // SAFETY: the block is plain memory, and outlives every access.
    let registers = unsafe { MmioRegion::new(block.as_mut_ptr().cast(), 8) }.unwrap();
    let values = [(0, Width::Word, 0x0403_0201), (4, Width::Half, 0x0605), (7, Width::Byte, 8)];
    for (offset, width, value) in values {
        registers.write(offset, width, value);
        assert_eq!(registers.read(offset, width), value);
    }
    for (offset, width, value) in values {
        // SAFETY: only this thread accesses the block.
        unsafe {
            assert_eq!(registers.read_exclusive(offset, width), value);
            registers.write_exclusive(offset, width, !value);
        }
    }
    assert_eq!(block.as_bytes(), [!1, !2, !3, !4, !5, !6, 0, !8]);
}

/// Passes a request through a split ring, and checks each kind of field: the ring's, an indirect
/// table's, and a message's in each direction.
fn check_split_ring(features: Features, is_big_endian: bool) {
    let encode = |value: u64, len: usize| match is_big_endian {
        true => value.to_be_bytes()[8 - len..].to_vec(),
        false => value.to_le_bytes()[..len].to_vec(),
    };
    let features = features | Features::INDIRECT_DESC | Features::EVENT_IDX;
    let machine = Machine::new();
    let options = Options::new().queue_size(4);
    // SAFETY: the device below serves on this thread, and is dropped first.
    let created = unsafe {
        FakeTransport::create_queue::<_, AtomicAccess>(machine.platform(), features, options)
    };
    let (mut driver, areas) = created.unwrap();
    // SAFETY: only this thread uses the memory.
    let (memory, alias) = unsafe { (machine.memory(), machine.memory()) };
    let mut device = Queue::new(alias, QueueIndex(0), &areas, features).unwrap();
    let bytes = |address: DeviceAddress, len: usize| {
        let mut bytes = vec![0; len];
        memory.read(address, &mut bytes).unwrap();
        bytes
    };
    let expect = |address: DeviceAddress, fields: &[(u64, usize)]| {
        let expected: Vec<_> = fields.iter().flat_map(|&(value, len)| encode(value, len)).collect();
        assert_eq!(bytes(address, expected.len()), expected, "{fields:x?}");
    };

    let [mut request, reply] = [4, 2].map(|len| Buffer::new(&machine.platform(), len).unwrap());
    request.copy_from_slice(&encode(0x0102_0304, 4));
    let addresses = [request.address(), reply.address()];
    driver.submit((Readable(request), Writable(reply))).unwrap();
    // Flags, index and the first head; then the descriptor's length and INDIRECT.
    expect(areas.driver, &[(0, 2), (1, 2), (0, 2)]);
    expect(areas.descriptors.offset(8), &[(32, 4), (4, 2)]);
    let table = bytes(areas.descriptors, 8).try_into().unwrap();
    let table = if is_big_endian { u64::from_be_bytes(table) } else { u64::from_le_bytes(table) };
    let [first, second] = addresses.map(DeviceAddress::get);
    let entries = [(first, 8), (4, 4), (1, 2), (1, 2), (second, 8), (2, 4), (2, 2)];
    expect(DeviceAddress::new(table), &entries);

    let served = device.serve(1, |chain| {
        assert_eq!(chain.reader.read_value(), Some(Le32::new(0x0102_0304)));
        chain.writer.write_value(Le16::new(0x0506)).unwrap();
        Ok(Outcome::Done)
    });
    assert_eq!(served.unwrap(), 1);
    // Flags, index, and the first entry's id and length.
    expect(areas.device, &[(0, 2), (1, 2), (0, 4), (2, 4)]);
    expect(addresses[1], &[(0x0506, 2)]);

    assert_eq!(driver.pop().unwrap().unwrap().written.get(), Ok(2));
    assert!(!driver.arm() && !device.arm());
    // The event indices, after each ring's four entries.
    expect(areas.driver.offset(4 + 4 * 2), &[(1, 2)]);
    expect(areas.device.offset(4 + 4 * 8), &[(1, 2)]);
}

#[test]
fn a_modern_ring_is_little_endian() {
    check_split_ring(Features::VERSION_1, false);
}

#[test]
fn a_legacy_ring_follows_the_guest() {
    check_split_ring(Features::empty(), cfg!(target_endian = "big"));
}
