//! Drivers that carry streams of bytes.

use std::io::{Read, Write};

use virtq::console::PortId;
use virtq::sound::{self, Format, Params, Sound};
use virtq::vsock::{Address, Port, Stream};
use virtq::{Console, Rng, Spin, Vsock};
use virtq_emu::devices::vsock::HostStream;
use virtq_emu::{ConsoleDevice, RngDevice, SoundDevice, VsockDevice};

use super::{MIB, Row, rows_for_sizes};
use crate::fixture::{Fixture, block_on, unchecked_model};

pub fn console() -> Vec<Row> {
    type Serial = Fixture<Console, ConsoleDevice>;
    const SIZES: &[usize] = &[1, MIB];
    let serial = |_| Fixture::new(ConsoleDevice::new(), unchecked_model(), Console::new);
    fn receive_on_host(fixture: &mut Serial, data: &[u8]) {
        assert_eq!(
            fixture.device.with(|host| host.port(PortId(0)).receive_slice().len()),
            data.len()
        );
    }
    fn read(fixture: &mut Serial, mut data: &mut [u8], call: fn(&mut Serial, &mut [u8]) -> usize) {
        assert_eq!(fixture.device.with(|host| host.port(PortId(0)).send(data)), data.len());
        while !data.is_empty() {
            let len = call(fixture, data);
            data = &mut data[len..];
        }
    }
    let output = rows_for_sizes(
        "console write",
        SIZES,
        serial,
        [
            Some(|fixture, data| {
                let mut offset = 0;
                while offset < data.len() {
                    offset += fixture.poll(|port| port.output.try_write(&data[offset..]));
                }
                fixture.poll(|port| Ok(port.output.is_flushed()?.then_some(())));
                receive_on_host(fixture, data);
            }),
            Some(|fixture, data| {
                fixture.driver.output.write_all(data, Spin).unwrap();
                receive_on_host(fixture, data);
            }),
            Some(|fixture, data| {
                block_on(fixture.driver.output.write_all_async(data)).unwrap();
                receive_on_host(fixture, data);
            }),
        ],
    );
    let input = rows_for_sizes(
        "console read",
        SIZES,
        serial,
        [
            Some(|fixture, data| {
                read(fixture, data, |fixture, data| {
                    fixture.poll(|driver| driver.input.try_read(data))
                })
            }),
            Some(|fixture, data| {
                read(fixture, data, |fixture, data| fixture.driver.input.read(data, Spin).unwrap())
            }),
            Some(|fixture, data| {
                read(fixture, data, |fixture, data| {
                    block_on(fixture.driver.input.read_async(data)).unwrap()
                });
            }),
        ],
    );
    output.chain(input).collect()
}

pub fn vsock() -> Vec<Row> {
    type Socket = Fixture<Stream, VsockDevice>;
    type Transfer = fn(&mut Socket, &mut [u8]) -> usize;
    const SIZES: &[usize] = &[64, MIB];
    let connected = |_| {
        let host = VsockDevice::new();
        host.listen(Port(1));
        let fixture = Fixture::new(host.clone(), unchecked_model(), |transport, platform| {
            Vsock::new(transport, platform)?.connect(Address::host(Port(1)), Spin)
        });
        (fixture, host.accept(Port(1)).unwrap())
    };
    /// Transfers all of `part`, in as many calls as necessary.
    fn transfer_all(fixture: &mut Socket, mut part: &mut [u8], call: Transfer) {
        while !part.is_empty() {
            let len = call(fixture, part);
            part = &mut part[len..];
        }
    }
    fn write((fixture, peer): &mut (Socket, HostStream), data: &mut [u8], call: Transfer) {
        for part in data.chunks_mut(HostStream::CAPACITY) {
            transfer_all(fixture, part, call);
            fixture.device.step();
            peer.read_exact(part).unwrap();
        }
    }
    fn read((fixture, peer): &mut (Socket, HostStream), data: &mut [u8], call: Transfer) {
        for part in data.chunks_mut(HostStream::CAPACITY) {
            peer.write_all(part).unwrap();
            transfer_all(fixture, part, call);
        }
    }
    let output = rows_for_sizes(
        "vsock write",
        SIZES,
        connected,
        [
            Some(|pair, data| {
                write(pair, data, |fixture, data| {
                    fixture.poll(|driver| driver.output.try_write(data))
                })
            }),
            Some(|pair, data| {
                write(pair, data, |fixture, data| fixture.driver.output.write(data, Spin).unwrap())
            }),
            Some(|pair, data| {
                write(pair, data, |fixture, data| {
                    block_on(fixture.driver.output.write_async(data)).unwrap()
                });
            }),
        ],
    );
    let input = rows_for_sizes(
        "vsock read",
        SIZES,
        connected,
        [
            Some(|pair, data| {
                read(pair, data, |fixture, data| fixture.poll(|driver| driver.input.try_read(data)))
            }),
            Some(|pair, data| {
                read(pair, data, |fixture, data| fixture.driver.input.read(data, Spin).unwrap())
            }),
            Some(|pair, data| {
                read(pair, data, |fixture, data| {
                    block_on(fixture.driver.input.read_async(data)).unwrap()
                });
            }),
        ],
    );
    output.chain(input).collect()
}

pub fn rng() -> Vec<Row> {
    rows_for_sizes::<Fixture<Rng, _>>(
        "entropy",
        &[32, MIB],
        |_| Fixture::new(RngDevice::seeded(1), unchecked_model(), Rng::new),
        [
            Some(|fixture, data| {
                let mut offset = 0;
                while offset < data.len() {
                    offset += fixture.poll(|rng| rng.try_read(&mut data[offset..]));
                }
            }),
            Some(|fixture, data| fixture.driver.fill(data, Spin).unwrap()),
            Some(|fixture, data| block_on(fixture.driver.fill_async(data)).unwrap()),
        ],
    )
    .collect()
}

pub fn sound() -> Vec<Row> {
    type Audio = Fixture<sound::Stream, SoundDevice>;
    const SIZES: &[usize] = &[4096, MIB];
    const PARAMS: Params = Params {
        format: Format::S16,
        rate: 48_000,
        channels: 2,
        period_len: 4096,
        period_count: 4,
    };
    fn open_stream(id: u32) -> Audio {
        Fixture::new(SoundDevice::new(), unchecked_model(), |transport, platform| {
            Sound::new(transport, platform)?.control.open(id, PARAMS, Spin)
        })
    }
    /// The last periods of a write are played during the next.
    fn play(fixture: &mut Audio, data: &mut [u8], write: fn(&mut Audio, &[u8])) {
        write(fixture, data);
        fixture.device.with(|host| _ = host.take_played_slice(0));
    }
    fn capture(fixture: &mut Audio, data: &mut [u8], read: fn(&mut Audio, &mut [u8])) {
        fixture.device.with(|host| host.feed(1, data));
        read(fixture, data);
    }
    let output = rows_for_sizes(
        "sound write",
        SIZES,
        |_| open_stream(0),
        [
            Some(|fixture, data| {
                play(fixture, data, |fixture, mut data| {
                    while !data.is_empty() {
                        data = &data[fixture.poll(|stream| stream.try_write(data))..];
                    }
                })
            }),
            Some(|fixture, data| {
                play(fixture, data, |fixture, data| fixture.driver.write_all(data, Spin).unwrap())
            }),
            Some(|fixture, data| {
                play(fixture, data, |fixture, data| {
                    block_on(fixture.driver.write_all_async(data)).unwrap()
                })
            }),
        ],
    );
    let input = rows_for_sizes(
        "sound read",
        SIZES,
        |_| open_stream(1),
        [
            Some(|fixture, data| {
                capture(fixture, data, |fixture, data| {
                    let mut offset = 0;
                    while offset < data.len() {
                        offset += fixture.poll(|stream| stream.try_read(&mut data[offset..]));
                    }
                })
            }),
            Some(|fixture, data| {
                capture(fixture, data, |fixture, data| {
                    fixture.driver.read_exact(data, Spin).unwrap()
                })
            }),
            Some(|fixture, data| {
                capture(fixture, data, |fixture, data| {
                    block_on(fixture.driver.read_exact_async(data)).unwrap()
                })
            }),
        ],
    );
    output.chain(input).collect()
}
