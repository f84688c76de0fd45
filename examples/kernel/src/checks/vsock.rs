//! Sockets. The kernel sends back the inverse of each byte that it gets, until the host closes.

use embassy_futures::join::join;
use virtq::dma::AnyPlatform;
use virtq::vsock::{Address, Port, Stream, VsockOptions};
use virtq::{AnyTransport, Error, Halt, Spin, Vsock};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

/// The host listens on these, and the kernel on the last.
const PINGS: Address = Address::host(Port(7));
const BULK: Address = Address::host(Port(0x0102_0304));
const LISTENING: Port = Port(22);

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let options = VsockOptions::new().window(64 << 10).buffers(16, 16);
    let vsock = Vsock::with_options(transport, platform, options)?;
    attach(vsock.device());
    println!("cid: {}", vsock.cid());

    let mut pings = vsock.connect(PINGS, Halt(arch::sleep))?;
    repeat_until_interrupted(|| ping(&mut pings))?;

    // The host fills this connection's window at once, and it stays unread during the bulk transfer.
    let mut listener = vsock.listen(LISTENING, 1)?;
    println!("listening: {}", listener.port());
    let stalled = listener.accept(Spin)?;
    let both = join(invert_from(&vsock, BULK), invert_from(&vsock, BULK));
    let (first, second) = interrupts::block_on(both);
    println!("inverted: {}", first? + second?);
    println!("inverted after a stall: {}", interrupts::block_on(invert(stalled))?);

    ping(&mut pings)?;
    pings.close(Halt(arch::sleep))
}

fn ping(stream: &mut Stream) -> Result<(), Error> {
    let mut heard = [0];
    stream.output.write_all(b"p", Halt(arch::sleep))?;
    assert_eq!((stream.input.read(&mut heard, Halt(arch::sleep))?, &heard), (1, b"p"));
    Ok(())
}

async fn invert_from(vsock: &Vsock, peer: Address) -> Result<usize, Error> {
    let mut stream = vsock.connect_async(peer).await?;
    // The host waits for a greeting.
    stream.output.write_all_async(b"!").await?;
    invert(stream).await
}

async fn invert(Stream { mut input, mut output }: Stream) -> Result<usize, Error> {
    let (mut bytes, mut total) = ([0; 4096], 0);
    while let len @ 1.. = input.read_async(&mut bytes).await? {
        bytes[..len].iter_mut().for_each(|byte| *byte = !*byte);
        let mut rest = &bytes[..len];
        while !rest.is_empty() {
            rest = &rest[output.write_async(rest).await?..];
        }
        total += len;
    }
    Ok(total)
}
