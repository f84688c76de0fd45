//! The virtio-fs driver, and a file system device that echoes each request's body.

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::dma::Direction;
use virtq::fs::{Completion, InHeader, OutHeader, Transfer};
use virtq::zerocopy::IntoBytes;
use virtq::{Buffer, Error, Fs, Options, Platform, Transport};
use virtq_emu::FsDevice;
use virtq_emu::devices::fs::encode_reply;
use virtq_emu::fuzz::FuzzInput;

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

const IN_HEADER_LEN: usize = size_of::<InHeader>();
const OUT_HEADER_LEN: usize = size_of::<OutHeader>();
const REPLY_CAPACITY: usize = 64;
const GUARD_BYTE: u8 = 0xee;

type Context<'a> = DriverContext<'a, FsDevice>;
type Driver = Fs<Transfer<Buffer>>;

#[derive(Arbitrary, Clone, Copy)]
pub struct FsTarget;

#[derive(Arbitrary)]
enum Operation {
    Read,
    Write,
    ReadAsync,
    Call { is_write: bool },
    Submit { is_write: bool },
    Pop,
    Forget,
    GetTag,
}

impl DeviceTarget for FsTarget {
    type Model = FsDevice;
    type Driver = Driver;

    fn new_model(self) -> FsDevice {
        FsDevice::new("share", |request| encode_reply(request, 0, &request[IN_HEADER_LEN..]))
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Driver, Error> {
        Fs::with_payload(transport, platform, options)
    }

    fn get_device(driver: &Driver) -> &Device {
        driver.device()
    }

    fn run_operations(self, mut fs: Driver, context: &Context<'_>, input: &mut FuzzInput<'_>) {
        let init = encode_request(InHeader::INIT, 0, &[]);
        context.check(fs.requests.request(&init, &mut [0; OUT_HEADER_LEN], context.timeout()));
        for unique in 1..256 {
            let Some((operation, fill)) = input.next_operation::<(_, u8)>() else { break };
            // A lookup is not ordered after an abandoned request, and its body can be arbitrary.
            let request =
                encode_request(InHeader::LOOKUP, unique, &[fill; 32][..usize::from(fill >> 3)]);
            let (header, body) = request.split_at(IN_HEADER_LEN);
            let (mut reply, queue) = ([GUARD_BYTE; REPLY_CAPACITY], &mut fs.requests);
            let (start, data) = reply.split_at_mut(OUT_HEADER_LEN);
            let result = match operation {
                Operation::Read => {
                    queue.request_read(&request, start, data, context.timeout()).map(Some)
                }
                Operation::Write => {
                    queue.request_write(header, body, &mut reply, context.timeout()).map(Some)
                }
                Operation::ReadAsync => {
                    context.poll_once(queue.request_read_async(&request, start, data))
                }
                Operation::Call { is_write } => {
                    let transfer = allocate_transfer(queue.device(), &request, is_write);
                    let result = queue.call(transfer, context.timeout());
                    result
                        .map(|done| check_completion(&done, context))
                        .map(|()| None)
                        .map_err(Error::from)
                }
                Operation::Submit { is_write } => {
                    let transfer = allocate_transfer(queue.device(), &request, is_write);
                    match queue.submit(transfer).map_err(Error::from) {
                        Err(Error::QueueFull) => Ok(None),
                        result => result.map(|()| queue.kick()).map(|()| None),
                    }
                }
                Operation::Pop => {
                    queue.device().idle();
                    queue
                        .pop()
                        .map(|done| done.inspect(|done| check_completion(done, context)))
                        .map(|_| None)
                }
                Operation::Forget => {
                    let forget = encode_request(InHeader::FORGET, unique, &[0; 8]);
                    fs.hiprio
                        .request(&forget, &mut [], context.timeout())
                        .map(|len| assert_eq!(len, 0))
                        .map(|()| None)
                }
                Operation::GetTag => fs
                    .tag()
                    .map(|tag| context.expect(tag == "share", "the tag is wrong"))
                    .map(|()| None),
            };
            let len = context.check(result).flatten();
            let (reply, tail) = reply.split_at(len.unwrap_or(0));
            assert!(tail.iter().all(|&byte| byte == GUARD_BYTE), "bytes past {len:?} changed");
            if len.is_some() {
                check_reply(&request, reply, context);
            }
        }
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        [InHeader::INIT, InHeader::LOOKUP, InHeader::FORGET]
            .map(|opcode| encode_request(opcode, 1, &[7; 8]))
            .into()
    }
}

fn encode_request(opcode: u32, unique: u64, body: &[u8]) -> Vec<u8> {
    [InHeader::new(opcode, unique, 1, body.len()).as_bytes(), body].concat()
}

/// The data is the request's body for a write, and the reply's otherwise.
fn allocate_transfer(device: &Device, request: &[u8], is_write: bool) -> Transfer<Buffer> {
    let (request, reply, data, direction): (_, &[u8], &[u8], _) = match is_write {
        true => (
            &request[..IN_HEADER_LEN],
            &[0; REPLY_CAPACITY],
            &request[IN_HEADER_LEN..],
            Direction::ToDevice,
        ),
        false => (request, &[0; OUT_HEADER_LEN], &[0; REPLY_CAPACITY], Direction::FromDevice),
    };
    let [request, reply, data] = [request, reply, data].map(|bytes| {
        let mut buffer = Buffer::new(device.platform(), bytes.len()).expect("guest memory is free");
        buffer.copy_from_slice(bytes);
        buffer
    });
    Transfer { request, reply, data, direction }
}

fn check_completion(done: &Completion<Transfer<Buffer>>, context: &Context<'_>) {
    let Some(reply) = context.check(done.reply()) else { return };
    let Transfer { request, data, direction, .. } = &done.transaction;
    let data_len = done.data_len().expect("the reply is valid");
    match direction {
        Direction::ToDevice => check_reply(&[&request[..], data].concat(), reply, context),
        Direction::FromDevice => {
            check_reply(request, &[reply, &data[..data_len]].concat(), context)
        }
    }
}

/// Whatever the device did, a reply is one whole message with its request's `unique`.
fn check_reply(request: &[u8], reply: &[u8], context: &Context<'_>) {
    let header = OutHeader::from_message(reply).expect("the reply has a header");
    assert_eq!(header.len.get() as usize, reply.len(), "a reply's len is wrong");
    assert_eq!(header.unique.as_bytes(), &request[8..16], "a reply has another request's unique");
    let expected = encode_reply(request, 0, &request[IN_HEADER_LEN..]);
    context.expect(expected.as_deref() == Some(reply), "a reply's body differs from its request's");
}
