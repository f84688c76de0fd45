//! The 9P driver, and a 9P device that echoes each request.

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::ninep::{Completion, Header, Transaction};
use virtq::{Buffer, Error, NineP, Options, Platform, Transport};
use virtq_emu::NinePDevice;
use virtq_emu::devices::ninep::message;
use virtq_emu::fuzz::FuzzInput;

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

const REPLY_CAPACITY: usize = 48;
const GUARD_BYTE: u8 = 0xee;
/// The driver reads no field of this message's body, so the body can be arbitrary.
const TLOCK: u8 = 52;

type Context<'a> = DriverContext<'a, NinePDevice>;

#[derive(Arbitrary, Clone, Copy)]
pub struct NinePTarget;

#[derive(Arbitrary)]
enum Operation {
    Request,
    RequestAsync,
    Call,
    Submit,
    Pop,
    GetMountTag,
}

impl DeviceTarget for NinePTarget {
    type Model = NinePDevice;
    type Driver = NineP;

    fn new_model(self) -> NinePDevice {
        NinePDevice::new("share", |request| Some(request.to_vec()))
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<NineP, Error> {
        NineP::with_options(transport, platform, options)
    }

    fn get_device(driver: &NineP) -> &Device {
        driver.device()
    }

    fn run_operations(self, mut driver: NineP, context: &Context<'_>, input: &mut FuzzInput<'_>) {
        let check_completion = |completion: Completion| {
            if let Some(reply) = context.check(completion.reply()) {
                check_reply(&completion.transaction.request, reply, context);
            }
        };
        for tag in 0..256 {
            let Some((operation, fill)) = input.next_operation::<(_, u8)>() else { break };
            let request = message(TLOCK, tag, &[fill; 32][..usize::from(fill >> 3)]);
            let mut reply = [GUARD_BYTE; REPLY_CAPACITY];
            let result = match operation {
                Operation::Request => {
                    driver.request(&request, &mut reply, context.timeout()).map(Some)
                }
                Operation::RequestAsync => {
                    context.poll_once(driver.request_async(&request, &mut reply))
                }
                Operation::Call => {
                    let transaction = allocate_transaction(&driver, &request);
                    let result = driver.call(transaction, context.timeout());
                    result.map(check_completion).map(|()| None).map_err(Error::from)
                }
                Operation::Submit => {
                    let transaction = allocate_transaction(&driver, &request);
                    match driver.submit(transaction).map_err(Error::from) {
                        Err(Error::QueueFull) => Ok(None),
                        result => result.map(|()| driver.kick()).map(|()| None),
                    }
                }
                Operation::Pop => {
                    driver.device().idle();
                    driver.pop().map(|completion| completion.map(check_completion)).map(|_| None)
                }
                Operation::GetMountTag => driver.mount_tag().map(|tag| {
                    context.expect(tag == "share", "the mount tag is wrong");
                    None
                }),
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
        vec![message(TLOCK, 1, &[]), message(TLOCK, 2, &[7; 20])]
    }
}

fn allocate_transaction(driver: &NineP, message: &[u8]) -> Transaction {
    let [mut request, reply] = [message.len(), REPLY_CAPACITY]
        .map(|len| Buffer::new(driver.device().platform(), len).expect("guest memory is free"));
    request.copy_from_slice(message);
    Transaction { request, reply }
}

/// Whatever the device did, a reply is one whole message with its request's tag.
fn check_reply(request: &[u8], reply: &[u8], context: &Context<'_>) {
    let [request_header, reply_header] =
        [request, reply].map(|message| Header::from_message(message).expect("it has a header"));
    assert_eq!(reply_header.size() as usize, reply.len(), "a reply's size field is wrong");
    assert_eq!(reply_header.tag, request_header.tag, "a reply has another request's tag");
    context.expect(reply == request, "a reply differs from its request");
}
