//! Drivers that send a request and wait for its reply.

use std::time::Duration;

use virtq::blk::Request;
use virtq::dma::Direction;
use virtq::fs::{self, InHeader, OutHeader, Transfer};
use virtq::gpu::{Pixel, Rect, Scanout};
use virtq::ninep::{self, Transaction};
use virtq::rtc::{ClockId, ClockType, Command, Rtc};
use virtq::zerocopy::IntoBytes;
use virtq::{Blk, Buffer, Fs, Gpu, NineP, Options, Spin};
use virtq_emu::devices::fs::encode_reply;
use virtq_emu::devices::ninep::message;
use virtq_emu::queue::Outcome;
use virtq_emu::{BlkDevice, FsDevice, GpuDevice, NinePDevice, RtcDevice};

use super::{MIB, Row, rows_for_sizes};
use crate::fixture::{Fixture, block_on, unchecked_model};

pub fn blk() -> Vec<Row> {
    const SIZES: &[usize] = &[512, 4096, MIB, 10 * MIB];
    let disk = |bytes| {
        let mut device = BlkDevice::in_memory(bytes);
        // Memory that was never written is one shared page of zeroes, which would make a read look faster.
        device.memory().unwrap().fill(7);
        let fixture = Fixture::new(device, unchecked_model(), Blk::new);
        let buffer = Buffer::new(&fixture.platform, bytes).ok();
        (fixture, buffer)
    };
    fn run_zero_copy(
        buffer: &mut Option<Buffer>,
        call: impl FnOnce(Request) -> virtq::blk::Completion,
    ) {
        let completion = call(Request::read(0, buffer.take().unwrap()));
        completion.result.unwrap();
        assert_eq!(buffer.insert(completion.request.payload).last(), Some(&7));
    }
    let zero_copy = rows_for_sizes(
        "block read, zero-copy",
        SIZES,
        disk,
        [
            Some(|(fixture, buffer), _| {
                run_zero_copy(buffer, |request| {
                    fixture.driver.submit(request).unwrap();
                    fixture.driver.kick();
                    fixture.poll(Blk::pop)
                });
            }),
            Some(|(fixture, buffer), _| {
                run_zero_copy(buffer, |request| fixture.driver.call(request, Spin).unwrap())
            }),
            Some(|(fixture, buffer), _| {
                run_zero_copy(buffer, |request| {
                    block_on(fixture.driver.call_async(request)).unwrap()
                })
            }),
        ],
    );
    let read = rows_for_sizes(
        "block read, slice",
        SIZES,
        disk,
        [
            None,
            Some(|(fixture, _), data| fixture.driver.read(0, data, Spin).unwrap()),
            Some(|(fixture, _), data| block_on(fixture.driver.read_async(0, data)).unwrap()),
        ],
    );
    let write = rows_for_sizes(
        "block write, slice",
        &[4096, 10 * MIB],
        disk,
        [
            None,
            Some(|(fixture, _), data| fixture.driver.write(0, data, Spin).unwrap()),
            Some(|(fixture, _), data| block_on(fixture.driver.write_async(0, data)).unwrap()),
        ],
    );
    zero_copy.chain(read).chain(write).collect()
}

pub fn ninep() -> Vec<Row> {
    const SIZES: &[usize] = &[64, MIB];
    /// A `Tclunk`, which this server replies to with as many bytes as the row has.
    const REQUEST: &[u8] = b"\x07\0\0\0\x78\x01\0";
    let share = |bytes: usize| {
        let reply = message(121, 1, &vec![7; bytes - REQUEST.len()]);
        let device = NinePDevice::with_handler("share", move |_, output| {
            output.write(&reply);
            Outcome::Done
        });
        let fixture = Fixture::new(device, unchecked_model(), NineP::new);
        let [mut request, reply] =
            [REQUEST.len(), bytes].map(|len| Buffer::new(&fixture.platform, len).unwrap());
        request.copy_from_slice(REQUEST);
        (fixture, Some(Transaction { request, reply }))
    };
    fn run_zero_copy(
        idle: &mut Option<Transaction>,
        call: impl FnOnce(Transaction) -> ninep::Completion,
    ) {
        let completion = call(idle.take().unwrap());
        assert_eq!(completion.reply().unwrap().last(), Some(&7));
        *idle = Some(completion.transaction);
    }
    let zero_copy = rows_for_sizes(
        "9p reply, zero-copy",
        SIZES,
        share,
        [
            Some(|(fixture, idle), _| {
                run_zero_copy(idle, |transaction| {
                    fixture.driver.submit(transaction).unwrap();
                    fixture.driver.kick();
                    fixture.poll(NineP::pop)
                });
            }),
            Some(|(fixture, idle), _| {
                run_zero_copy(idle, |request| fixture.driver.call(request, Spin).unwrap())
            }),
            Some(|(fixture, idle), _| {
                run_zero_copy(idle, |request| block_on(fixture.driver.call_async(request)).unwrap())
            }),
        ],
    );
    let slices = rows_for_sizes(
        "9p reply, slice",
        SIZES,
        share,
        [
            None,
            Some(|(fixture, _), reply| {
                assert_eq!(fixture.driver.request(REQUEST, reply, Spin), Ok(reply.len()))
            }),
            Some(|(fixture, _), reply| {
                assert_eq!(block_on(fixture.driver.request_async(REQUEST, reply)), Ok(reply.len()));
            }),
        ],
    );
    zero_copy.chain(slices).collect()
}

pub fn fs() -> Vec<Row> {
    const SIZES: &[usize] = &[4096, MIB];
    const REPLY_LEN: usize = size_of::<OutHeader>();
    fn encode_read(size: usize) -> [u8; 80] {
        let mut request = [0; 80];
        InHeader::new(InHeader::READ, 1, 2, 40).write_to_prefix(&mut request).unwrap();
        request[56..60].copy_from_slice(&(size as u32).to_le_bytes());
        request
    }
    let create_fixture = |bytes: usize| {
        let reply = encode_reply(&encode_read(bytes), 0, &vec![7; bytes]).unwrap();
        let device = FsDevice::with_handler("share", move |_, output| {
            output.write(&reply);
            Outcome::Done
        });
        let mut fixture = Fixture::new(device, unchecked_model(), |transport, platform| {
            Fs::with_payload(transport, platform, Options::new())
        });
        let init = InHeader::new(InHeader::INIT, 1, 0, 0);
        fixture
            .driver
            .requests
            .request(init.as_bytes(), &mut vec![0; REPLY_LEN + bytes], Spin)
            .unwrap();
        let [mut request, reply, data] =
            [80, REPLY_LEN, bytes].map(|len| Buffer::new(&fixture.platform, len).unwrap());
        request.copy_from_slice(&encode_read(bytes));
        (fixture, Some(Transfer { request, reply, data, direction: Direction::FromDevice }))
    };
    type Read = Transfer<Buffer>;
    fn run_zero_copy(idle: &mut Option<Read>, call: impl FnOnce(Read) -> fs::Completion<Read>) {
        let completion = call(idle.take().unwrap());
        assert_eq!(completion.data_len(), Ok(completion.transaction.data.len()));
        *idle = Some(completion.transaction);
    }
    let zero_copy = rows_for_sizes(
        "virtio-fs read, zero-copy",
        SIZES,
        create_fixture,
        [
            Some(|(fixture, idle), _| {
                run_zero_copy(idle, |read| {
                    fixture.driver.requests.submit(read).unwrap();
                    fixture.driver.requests.kick();
                    fixture.poll(|fs| fs.requests.pop())
                });
            }),
            Some(|(fixture, idle), _| {
                run_zero_copy(idle, |read| fixture.driver.requests.call(read, Spin).unwrap())
            }),
            Some(|(fixture, idle), _| {
                run_zero_copy(idle, |read| {
                    block_on(fixture.driver.requests.call_async(read)).unwrap()
                })
            }),
        ],
    );
    let slices = rows_for_sizes(
        "virtio-fs read, slice",
        SIZES,
        create_fixture,
        [
            None,
            Some(|(fixture, _), data| {
                let (request, queue) = (encode_read(data.len()), &mut fixture.driver.requests);
                assert_eq!(
                    queue.request_read(&request, &mut [0; REPLY_LEN], data, Spin),
                    Ok(REPLY_LEN + data.len())
                );
            }),
            Some(|(fixture, _), data| {
                let (request, queue) = (encode_read(data.len()), &fixture.driver.requests);
                let len = block_on(queue.request_read_async(&request, &mut [0; REPLY_LEN], data));
                assert_eq!(len, Ok(REPLY_LEN + data.len()));
            }),
        ],
    );
    zero_copy.chain(slices).collect()
}

pub fn rtc() -> Vec<Row> {
    const TIME: Duration = Duration::from_secs(7);
    let create_clock = |_| {
        Fixture::new(RtcDevice::new().with_clock(ClockType::UTC, TIME), unchecked_model(), Rtc::new)
    };
    rows_for_sizes(
        "clock read",
        &[8],
        create_clock,
        [
            Some(|fixture, _| {
                assert_eq!(fixture.poll(|rtc| rtc.try_call(Command::read(ClockId(0)))), TIME)
            }),
            Some(|fixture, _| {
                assert_eq!(fixture.driver.call(Command::read(ClockId(0)), Spin), Ok(TIME))
            }),
            Some(|fixture, _| {
                assert_eq!(block_on(fixture.driver.call_async(Command::read(ClockId(0)))), Ok(TIME))
            }),
        ],
    )
    .collect()
}

pub fn gpu() -> Vec<Row> {
    let display = |_| {
        let mut fixture = Fixture::new(GpuDevice::new(4096, 2560), unchecked_model(), Gpu::new);
        fixture.driver.fit(Scanout(0), Spin).unwrap();
        fixture.driver.flush(Spin).unwrap();
        fixture
    };
    /// Paints a square of that many bytes, or as wide as the frame.
    fn paint(gpu: &mut Gpu, bytes: usize) -> &mut Gpu {
        let pixels = (bytes / size_of::<Pixel>()) as u32;
        let width = if bytes > 4 * MIB { 4096 } else { pixels.isqrt() };
        let area = Rect::new(0, 0, width, pixels / width);
        gpu.canvas(Scanout(0)).unwrap().fill(area, Pixel::rgb(1, 2, 3));
        gpu
    }
    rows_for_sizes(
        "display fill and flush",
        &[1024, 4 * MIB, 40 * MIB],
        display,
        [
            Some(|fixture, data| {
                paint(&mut fixture.driver, data.len());
                fixture.poll(Gpu::try_flush);
            }),
            Some(|fixture, data| paint(&mut fixture.driver, data.len()).flush(Spin).unwrap()),
            Some(|fixture, data| {
                block_on(paint(&mut fixture.driver, data.len()).flush_async()).unwrap()
            }),
        ],
    )
    .collect()
}
