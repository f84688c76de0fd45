//! Receives messages from a front end, which may send invalid or incomplete ones.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::cmsg_space;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionread;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recv, recvmsg};
use vhost::vhost_user::message::{
    FrontendReq, MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE, VhostUserHeaderFlag, VhostUserMemoryRegion,
    VhostUserVringAddrFlags,
};
use vhost::vhost_user::{
    BackendReqHandler, Error, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
};
use zerocopy::{FromBytes, IntoBytes};

use super::deadline;
use super::session::{Session, VERSION};
use crate::state::lock;

/// How long a front end has to finish a message that it has begun, and to read the reply.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(2);

const NEED_REPLY: u32 = VhostUserHeaderFlag::NEED_REPLY.bits();

/// The request, the flags, and the length of the body.
type Header = [u32; 3];

pub(super) struct Connection {
    pub(super) stream: UnixStream,
    handler: BackendReqHandler<Mutex<Session>>,
    session: Arc<Mutex<Session>>,
}

impl Connection {
    pub(super) fn new(stream: UnixStream, session: &Arc<Mutex<Session>>) -> io::Result<Self> {
        let handler = BackendReqHandler::from_stream(stream.try_clone()?, Arc::clone(session));
        Ok(Self { stream, handler, session: Arc::clone(session) })
    }

    /// Acts on the message that has begun to arrive. `false` means that the front end has disconnected.
    pub(super) fn receive(&mut self) -> io::Result<bool> {
        let mut bytes = [0; size_of::<Header>() + MAX_MSG_SIZE];
        let mut message = &[][..];
        let Self { stream, handler, session } = self;
        let shut_down = || drop(stream.shutdown(Shutdown::Both));
        let result = deadline::run_with_timeout(MESSAGE_TIMEOUT, shut_down, || {
            message = peek_complete_message(stream, &mut bytes);
            intercept_message(stream, session, message).unwrap_or_else(|| handler.handle_request())
        })?;
        let reason = match result {
            Some(Ok(())) => return Ok(true),
            Some(Err(Error::Disconnected | Error::SocketBroken(_))) => return Ok(false),
            Some(Err(Error::ReqHandlerError(reason))) => reason.to_string(),
            Some(Err(Error::InvalidMessage)) => {
                "its request, flags, length, fields or descriptors are not valid".into()
            }
            Some(Err(error)) => error.to_string(),
            None => {
                format!("it was still incomplete, or its reply unread, after {MESSAGE_TIMEOUT:?}")
            }
        };
        let request = u32::read_from_prefix(message).ok();
        Err(io::Error::other(match request.map(|(code, _)| FrontendReq::try_from(code)) {
            Some(Ok(request)) => format!("{request:?}: {reason}"),
            _ => format!("an unknown message: {reason}"),
        }))
    }
}

/// Waits until the next message is complete or never will be, and returns its start. The `vhost` crate
/// would refuse a body that comes in parts.
fn peek_complete_message<'a>(stream: &UnixStream, bytes: &'a mut [u8]) -> &'a [u8] {
    const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
    loop {
        let available_len = ioctl_fionread(stream).unwrap_or(u64::MAX);
        let peeked = recv(stream, &mut *bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT);
        let len = peeked.map_or(0, |(len, _)| len);
        let body = Header::read_from_prefix(&bytes[..len]).map(|([.., body], _)| body as usize);
        let message_len =
            size_of::<Header>() + body.ok().filter(|&len| len <= MAX_MSG_SIZE).unwrap_or(0);
        if available_len >= message_len as u64
            || poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&POLL_INTERVAL)) == Ok(1)
        {
            return &bytes[..len];
        }
    }
}

/// Handles the messages that the `vhost` crate would refuse or mishandle. `message` is the start of the
/// next one, which is still in the socket.
fn intercept_message(
    mut stream: &UnixStream,
    session: &Mutex<Session>,
    message: &[u8],
) -> Option<Result<(), Error>> {
    let ([code, flags, len], body) = Header::read_from_prefix(message).ok()?;
    let body = body.get(..len as usize).filter(|_| flags & !NEED_REPLY == VERSION)?;
    let words = <[u32; 2]>::read_from_prefix(body).ok();
    let mut session = lock(session);
    let take_files = || take_message(stream, size_of::<Header>() + body.len());
    let has_reply_ack = session.protocol.contains(VhostUserProtocolFeatures::REPLY_ACK);
    let mut reply_len = (flags & NEED_REPLY != 0 && has_reply_ack).then_some(8);
    let result = match (FrontendReq::try_from(code).ok()?, words) {
        // QEMU enables a network's rings before it sets the features.
        (FrontendReq::SET_VRING_ENABLE, Some(([index, value @ 0..=1], []))) => {
            take_files().and_then(|_| session.set_vring_enable(index, value == 1))
        }
        // A misaligned ring is the driver's violation, and is reported as one.
        (FrontendReq::SET_VRING_ADDR, Some(([index, flags], addresses))) => {
            let [descriptors, device, driver, log] = <[u64; 4]>::read_from_bytes(addresses).ok()?;
            let flags = VhostUserVringAddrFlags::from_bits(flags)?;
            take_files().and_then(|_| {
                session.set_vring_addr(index, flags, descriptors, device, driver, log)
            })
        }
        // User-mode Linux sends an array of a fixed length, however many regions it has.
        (FrontendReq::SET_MEM_TABLE, Some(([region_count, _], regions))) if region_count != 0 => {
            let regions = regions.as_chunks::<32>().0.get(..region_count as usize)?;
            let regions = regions.iter().map(|bytes| {
                let [guest_phys_addr, memory_size, user_addr, mmap_offset]: [u64; 4] =
                    zerocopy::transmute!(*bytes);
                VhostUserMemoryRegion { guest_phys_addr, memory_size, user_addr, mmap_offset }
            });
            let regions: Vec<_> = regions.collect();
            take_files().and_then(|files| match files.len() == regions.len() {
                true => session.set_mem_table(&regions, files, None).map(drop),
                false => Err(Error::InvalidMessage),
            })
        }
        // The crate keeps this socket to itself, and cannot announce a change of configuration.
        (FrontendReq::SET_BACKEND_REQ_FD, _) => take_files().and_then(|files| {
            let [channel] = <[File; 1]>::try_from(files).map_err(|_| Error::InvalidMessage)?;
            session.backend_channel = Some(channel.into());
            Ok(())
        }),
        // The protocol's error reply is empty. The connection then ends too, since a front end that is
        // built on the crate waits for a payload regardless.
        (FrontendReq::GET_CONFIG, Some(([offset, _], _)))
            if let config_len = session.state.config.bytes.len()
                && offset as usize >= config_len =>
        {
            reply_len = Some(0);
            let reason =
                format!("offset {offset:#x} is outside the configuration of {config_len} bytes");
            take_files().and(Err(Error::ReqHandlerError(io::Error::other(reason))))
        }
        _ => return None,
    };
    let Some(reply_len) = reply_len else { return Some(result) };
    let header: Header = [code, VERSION | VhostUserHeaderFlag::REPLY.bits(), reply_len];
    let status = u64::from(result.is_err());
    let reply = [header.as_bytes(), &status.as_bytes()[..reply_len as usize]].concat();
    Some(result.and(stream.write_all(&reply).map_err(convert_socket_error)))
}

/// Removes a message of `len` bytes from the socket, and returns the descriptors that came with it.
fn take_message(mut stream: &UnixStream, len: usize) -> Result<Vec<File>, Error> {
    let mut bytes = vec![0; len];
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        recvmsg(stream, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
            .map_err(|errno| convert_socket_error(errno.into()))?;
    stream.read_exact(&mut bytes[received.bytes..]).map_err(convert_socket_error)?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            files.extend(descriptors.map(File::from));
        }
    }
    Ok(files)
}

fn convert_socket_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Error::SocketBroken(error),
        _ => Error::SocketError(error),
    }
}
