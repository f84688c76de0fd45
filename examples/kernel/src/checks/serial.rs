//! Consoles. The host's end of each port echoes what it gets, but for two bytes that are commands.

use core::fmt::Write;

use embassy_futures::join::join;
use virtq::console::{Emergency, PortId, Ports};
use virtq::dma::AnyPlatform;
use virtq::{AnyTransport, Blocking, Console, Error, Halt, Spin, Wait};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_single_port, check_multiport];

/// Asks the host for `TRANSFER_LEN` bytes, which it expects back.
const SEND: u8 = 0xff;
/// Asks the host to plug a port in or, on that port, to unplug it.
const PLUG: u8 = 0xfe;

/// More than the driver's buffers hold, so that the host has to wait for the reader.
const TRANSFER_LEN: usize = 10_000;

fn check_single_port(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    Emergency::new(&transport)?.write(b"before set-up\n")?;
    let mut console = Console::new(transport, platform)?;
    attach(console.device());
    Emergency::of(console.device())?.write(b"after set-up\n")?;
    println!("big-endian: {}", cfg!(target_endian = "big"));
    check_every_style(&mut console)
}

fn check_multiport(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut ports = Ports::new(transport, platform)?;
    attach(ports.device());
    let mut agent = interrupts::block_on(ports.open_async("agent"))?;
    let mut console = ports.open(PortId(0), Halt(arch::sleep))?;
    check_every_style(&mut agent)?;
    let both = join(echo_async(&mut console), echo_async(&mut agent));
    let (first, second) = interrupts::block_on(both);
    first.and(second)?;

    drop(agent);
    console.output.write_all(&[PLUG], Spin)?;
    let mut late = ports.open("late", Halt(arch::sleep))?;
    echo(&mut late, Spin)?;
    ports.try_next_change()?;
    for (id, port) in ports.iter() {
        println!("port: {id} {:?} {} {}", port.name, port.is_console, port.host_open);
    }

    late.output.write(&[PLUG], Spin)?;
    while ports.info(late.id()).is_some() {
        interrupts::block_on(ports.next_change_async())?;
    }
    assert_eq!(late.input.read(&mut [0], Spin), Err(Error::PortRemoved(late.id())));
    Ok(())
}

fn check_every_style(console: &mut Console) -> Result<(), Error> {
    let mut serial = 0;
    repeat_until_interrupted(|| {
        serial += 1;
        check_host_echo(console, serial)
    })?;
    echo(console, Spin)?;
    echo(console, Halt(arch::sleep))?;
    interrupts::block_on(echo_async(console))
}

/// The host echoes the kernel.
fn check_host_echo(console: &mut Console, serial: u32) -> Result<(), Error> {
    write!(Blocking(&mut *console, Spin), "ping {serial}").expect("the port takes text");
    let mut expected = heapless::String::<16>::new();
    write!(expected, "ping {serial}").expect("it fits");
    for letter in expected.bytes() {
        let mut echoed = [0];
        console.input.read(&mut echoed, Halt(arch::sleep))?;
        assert_eq!(echoed, [letter]);
    }
    Ok(())
}

/// The kernel echoes the host.
fn echo(Console { input, output }: &mut Console, mut wait: impl Wait) -> Result<(), Error> {
    output.write_all(&[SEND], &mut wait)?;
    let (mut bytes, mut remaining_len) = ([0; 300], TRANSFER_LEN);
    while remaining_len != 0 {
        let len = input.read(&mut bytes, &mut wait)?;
        output.write_all(&bytes[..len], &mut wait)?;
        remaining_len -= len;
    }
    Ok(())
}

async fn echo_async(Console { input, output }: &mut Console) -> Result<(), Error> {
    output.write_all_async(&[SEND]).await?;
    let (mut bytes, mut remaining_len) = ([0; 300], TRANSFER_LEN);
    while remaining_len != 0 {
        let len = input.read_async(&mut bytes).await?;
        output.write_all_async(&bytes[..len]).await?;
        remaining_len -= len;
    }
    Ok(())
}
