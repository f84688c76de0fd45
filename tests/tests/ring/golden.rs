//! Ring bytes worked out from the structs in §2.7 and §2.8 of the standard. They are the same on
//! every byte order and word size. `..` is a byte that the standard leaves free.

use virtq::dma::RawSpan;
use virtq::queue::{Readable, Writable};
use virtq::{DeviceAddress, Features};
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::Outcome;

use crate::fixture::{RingFixture, read_array};
use crate::mock_driver::{DATA, DESCRIPTORS, DEVICE_AREA, DRIVER_AREA, MockDriverRing};

const MODERN: Features = Features::VERSION_1;
const PACKED: Features = MODERN.union(Features::RING_PACKED);

fn parse_hex(text: &str) -> impl Iterator<Item = Option<u8>> {
    let byte = |word| (word != "..").then(|| u8::from_str_radix(word, 16).unwrap());
    text.split_whitespace().map(byte)
}

fn write_hex(memory: &GuestMemory, address: DeviceAddress, text: &str) {
    memory.write(address, &parse_hex(text).map(Option::unwrap).collect::<Vec<_>>()).unwrap();
}

#[track_caller]
fn assert_hex(memory: &GuestMemory, address: DeviceAddress, text: &str) {
    let expected: Vec<_> = parse_hex(text).collect();
    let found = expected.iter().enumerate();
    let found = found
        .map(|(offset, byte)| byte.map(|_| read_array::<1>(memory, address.offset(offset))[0]));
    assert_eq!(format!("{:02x?}", found.collect::<Vec<_>>()), format!("{expected:02x?}"));
}

type Pair = (Option<Readable<RawSpan>>, Writable<RawSpan>);

fn span(address: u64, len: u32) -> RawSpan {
    // SAFETY: no device follows these addresses.
    unsafe { RawSpan::new(DeviceAddress::new(address), len) }
}

fn create_single_span() -> Pair {
    (None, Writable(span(0x1_0000_2000, 0x0200)))
}

fn create_span_pair() -> Pair {
    let request = Readable(span(0x0102_0304_0506_0708, 0x10));
    (Some(request), Writable(span(0x1112_1314_1516_1718, 0x0a0b_0c0d)))
}

fn next_length(fixture: &mut RingFixture<Pair>) -> Option<usize> {
    fixture.driver.pop().unwrap().map(|done| done.written.get().unwrap())
}

/// `IN_ORDER` fixes which descriptors the driver takes.
#[test]
fn split_driver() {
    let mut fixture = RingFixture::new(MODERN | Features::IN_ORDER, 4);
    let (memory, areas) = (fixture.memory(), fixture.areas);
    fixture.driver.submit(create_single_span()).unwrap();
    fixture.driver.submit(create_span_pair()).unwrap();
    let table = "00 20 00 00 01 00 00 00   00 02 00 00   02 00   .. ..
                 08 07 06 05 04 03 02 01   10 00 00 00   01 00   02 00
                 18 17 16 15 14 13 12 11   0d 0c 0b 0a   02 00   .. ..";
    assert_hex(&memory, areas.descriptors, table);
    assert_hex(&memory, areas.driver, "01 00   02 00   00 00   01 00");

    // One entry, which names the second request, completes both.
    write_hex(&memory, areas.device, "00 00   02 00   01 00 00 00  04 03 02 01");
    assert_eq!([(); 3].map(|()| next_length(&mut fixture)), [Some(0x200), Some(0x0102_0304), None]);

    // A chain that starts in the last descriptor goes on in the first.
    fixture.driver.submit(create_span_pair()).unwrap();
    assert!(!fixture.driver.arm());
    let [first, last] = [0, 48].map(|offset| areas.descriptors.offset(offset));
    assert_hex(&memory, last, "08 07 06 05 04 03 02 01   10 00 00 00   01 00   00 00");
    assert_hex(&memory, first, "18 17 16 15 14 13 12 11   0d 0c 0b 0a   02 00   .. ..");
    assert_hex(&memory, areas.driver, "00 00   03 00   00 00   01 00   03 00");
}

#[test]
fn split_driver_with_a_table_and_an_event() {
    let mut fixture = RingFixture::new(
        MODERN | Features::IN_ORDER | Features::INDIRECT_DESC | Features::EVENT_IDX,
        2,
    );
    let (memory, areas) = (fixture.memory(), fixture.areas);
    fixture.driver.submit(create_span_pair()).unwrap();
    assert_hex(&memory, areas.descriptors.offset(8), "20 00 00 00   04 00");
    let table = "08 07 06 05 04 03 02 01   10 00 00 00   01 00   01 00
                 18 17 16 15 14 13 12 11   0d 0c 0b 0a   02 00   .. ..";
    assert_hex(
        &memory,
        DeviceAddress::new(u64::from_le_bytes(read_array(&memory, areas.descriptors))),
        table,
    );

    write_hex(&memory, areas.device, "00 00   01 00   00 00 00 00  07 00 00 00");
    assert_eq!(next_length(&mut fixture), Some(7));
    assert!(!fixture.driver.arm());
    assert_hex(&memory, areas.driver, "00 00   01 00   00 00  .. ..   01 00");
}

#[test]
fn packed_driver() {
    let mut fixture = RingFixture::new(PACKED | Features::EVENT_IDX, 4);
    let (memory, areas) = (fixture.memory(), fixture.areas);
    let entry = |index: usize| areas.descriptors.offset(16 * index);
    fixture.driver.submit(create_single_span()).unwrap();
    fixture.driver.submit(create_span_pair()).unwrap();
    let ring = "00 20 00 00 01 00 00 00   00 02 00 00   .. ..   82 00
                08 07 06 05 04 03 02 01   10 00 00 00   .. ..   81 00
                18 17 16 15 14 13 12 11   0d 0c 0b 0a   .. ..   82 00
                .. .. .. .. .. .. .. ..   .. .. .. ..   .. ..   00 00";
    assert_hex(&memory, entry(0), ring);
    assert_hex(&memory, areas.driver, ".. ..   01 00");

    // The pair completes first, and takes two entries of the used side.
    let [single_id, pair_id] =
        [0, 2].map(|index| read_array::<2>(&memory, entry(index).offset(12)));
    for (index, id, len) in [(0, pair_id, "04 03 02 01"), (2, single_id, "07 00 00 00")] {
        write_hex(&memory, entry(index).offset(8), len);
        memory.write(entry(index).offset(12), &id).unwrap();
        write_hex(&memory, entry(index).offset(14), "82 80");
    }
    assert_eq!([(); 3].map(|()| next_length(&mut fixture)), [Some(0x0102_0304), Some(7), None]);

    // The wrap counter flips in the middle of a chain.
    fixture.driver.submit(create_span_pair()).unwrap();
    assert!(!fixture.driver.arm());
    assert_hex(&memory, entry(3), "08 07 06 05 04 03 02 01   10 00 00 00   .. ..   81 00");
    assert_hex(&memory, entry(0), "18 17 16 15 14 13 12 11   0d 0c 0b 0a   .. ..   02 80");
    assert_hex(&memory, areas.driver, "03 80   02 00");
}

#[test]
fn packed_driver_with_a_table() {
    let mut fixture = RingFixture::new(PACKED | Features::INDIRECT_DESC, 2);
    let (memory, areas) = (fixture.memory(), fixture.areas);
    fixture.driver.submit(create_span_pair()).unwrap();
    assert!(!fixture.driver.arm());
    assert_hex(&memory, areas.descriptors.offset(8), "20 00 00 00   .. ..   84 00");
    let table = "08 07 06 05 04 03 02 01   10 00 00 00   .. ..   00 00
                 18 17 16 15 14 13 12 11   0d 0c 0b 0a   .. ..   02 00";
    assert_hex(
        &memory,
        DeviceAddress::new(u64::from_le_bytes(read_array(&memory, areas.descriptors))),
        table,
    );
    assert_hex(&memory, areas.driver, ".. ..   00 00");
}

#[test]
fn legacy_driver_uses_the_guests_byte_order() {
    let mut fixture = RingFixture::new(Features::empty(), 4);
    let (memory, areas) = (fixture.memory(), fixture.areas);
    fixture.driver.submit(create_single_span()).unwrap();
    assert_eq!(
        (areas.driver, areas.device),
        (areas.descriptors.offset(64), areas.descriptors.offset(4096))
    );
    assert_eq!(read_array(&memory, areas.driver.offset(2)), 1_u16.to_ne_bytes());
    let head = areas
        .descriptors
        .offset(16 * usize::from(u16::from_ne_bytes(read_array(&memory, areas.driver.offset(4)))));
    assert_eq!(read_array(&memory, head), 0x1_0000_2000_u64.to_ne_bytes());
    assert_eq!(read_array(&memory, head.offset(8)), 0x200_u32.to_ne_bytes());
    assert_eq!(read_array(&memory, head.offset(12)), 2_u16.to_ne_bytes());
}

const AREAS: [DeviceAddress; 3] = [
    DeviceAddress::new(DESCRIPTORS),
    DeviceAddress::new(DRIVER_AREA),
    DeviceAddress::new(DEVICE_AREA),
];

/// Serves `count` chains, each of which contains "hi" or nothing, and writes up to `reply` zeroes.
fn serve_requests(ring: &mut MockDriverRing, count: usize, reply: u64) {
    ring.put(DATA, b"hi");
    let served = ring.queue.serve(8, |chain| {
        let mut request = [0; 8];
        let len = chain.reader.read(&mut request);
        assert!(len == 0 || request[..len] == *b"hi");
        chain.writer.write_zeroes(reply);
        Ok(Outcome::Done)
    });
    assert_eq!(served, Ok(count));
}

#[test]
fn split_device() {
    let [descriptors, driver, device] = AREAS;
    let table = "00 00 02 00 00 00 00 00   02 00 00 00   01 00   01 00
                 00 10 02 00 00 00 00 00   04 03 00 00   02 00   00 00
                 00 20 02 00 00 00 00 00   05 01 00 00   02 00   00 00";
    for (extra, reply, used) in [
        (Features::empty(), 0x102, "00 00 00 00  02 01 00 00   02 00 00 00  02 01 00 00"),
        // Both are written in full, so one entry stands for them.
        (Features::IN_ORDER, 0x400, "02 00 00 00  05 01 00 00   00 00 00 00  00 00 00 00"),
    ] {
        let mut ring = MockDriverRing::new(MODERN | Features::EVENT_IDX | extra, 4);
        write_hex(ring.queue.memory(), descriptors, table);
        write_hex(ring.queue.memory(), driver, "00 00   02 00   00 00   02 00");
        serve_requests(&mut ring, 2, reply);
        assert!(!ring.queue.arm());
        let memory = ring.queue.memory();
        assert_hex(memory, device, &format!("00 00   02 00   {used}"));
        assert_hex(memory, device.offset(4 + 8 * 4), "02 00");
        assert_hex(memory, descriptors, table);
    }
}

#[test]
fn packed_device() {
    let [descriptors, _, device] = AREAS;
    let bytes = "00 00 02 00 00 00 00 00   02 00 00 00   00 00   81 00
                 00 10 02 00 00 00 00 00   04 03 00 00   34 12   82 00
                 00 20 02 00 00 00 00 00   05 01 00 00   03 00   82 00";
    for (extra, reply, first, third) in [
        (Features::empty(), 0x102, "02 01 00 00  34 12  82 80", "02 01 00 00  03 00  82 80"),
        (Features::IN_ORDER, 0x400, "05 01 00 00  03 00  82 80", "05 01 00 00  03 00  82 00"),
    ] {
        let mut ring = MockDriverRing::new(PACKED | Features::EVENT_IDX | extra, 3);
        write_hex(ring.queue.memory(), descriptors, bytes);
        serve_requests(&mut ring, 2, reply);
        assert_hex(ring.queue.memory(), descriptors.offset(8), first);
        assert_hex(ring.queue.memory(), descriptors.offset(40), third);

        // After the wrap AVAIL and USED are clear, and so is WRITE if nothing was written.
        write_hex(
            ring.queue.memory(),
            descriptors,
            "00 00 02 00 00 00 00 00   02 00 00 00   09 00   00 80",
        );
        serve_requests(&mut ring, 1, reply);
        assert!(!ring.queue.arm());
        assert_hex(ring.queue.memory(), descriptors.offset(12), "09 00   00 00");
        assert_hex(ring.queue.memory(), device, "01 00   02 00");
    }
}
