//! The 9P transport.

use std::assert_matches;
use std::pin::pin;
use std::task::Poll;

use virtq::ninep::{Header, Transaction};
use virtq::wire::ninep::MOUNT_TAG;
use virtq::{Buffer, DeviceType, Error, NineP, Options, RequestError, wait};
use virtq_emu::devices::ninep::message;
use virtq_emu::faults::Fault;
use virtq_emu::{Interface, Model, NinePDevice, Personality};
use virtq_tests::{
    Executor, Fixture, Task, default_timeout, expire_after, for_each_model, missing_features,
    random_bytes,
};

/// A reply that only this request could have brought: its body, backwards.
pub fn mirror(request: &[u8]) -> Option<Vec<u8>> {
    let header = Header::from_message(request)?;
    let body = Vec::from_iter(request[7..].iter().rev().copied());
    Some(message(header.type_ + 1, header.tag(), &body))
}

pub fn share() -> NinePDevice {
    NinePDevice::new("share", mirror)
}

fn make_request(tag: u16, len: usize) -> Vec<u8> {
    message(116, tag, &random_bytes(tag.into(), len))
}

fn open_share(fixture: &Fixture<NinePDevice>) -> NineP {
    let share = NineP::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(share.device());
    share
}

pub fn create_transaction(
    fixture: &Fixture<NinePDevice>,
    message: &[u8],
    reply_len: usize,
) -> Transaction {
    let buffer = |len| Buffer::new(&fixture.machine.platform(), len).unwrap();
    let mut request = buffer(message.len());
    request.copy_from_slice(message);
    Transaction { request, reply: buffer(reply_len) }
}

/// Runs a task for each request, polling only those that were woken, and checks each reply.
fn run_concurrent_requests(
    fixture: &Fixture<NinePDevice>,
    share: &NineP,
    count: u16,
    reply_len: usize,
) {
    let call = async |tag| {
        let (request, mut reply) = (make_request(tag, 20), vec![0; reply_len]);
        let len = share.request_async(&request, &mut reply).await.unwrap();
        assert_eq!(reply[..len], mirror(&request).unwrap());
    };
    let mut tasks = Executor::new();
    (0..count).for_each(|tag| tasks.start(call(tag)));
    tasks.run_until(0, || _ = fixture.device.step());
}

#[test]
fn every_style_gets_its_own_reply() {
    for_each_model(share, |fixture| {
        let mut share = open_share(fixture);
        assert_eq!(share.mount_tag().unwrap(), "share");
        for (tag, len) in [(0x0102, 300), (1, 0), (0xffff, 70_000), (2, 9)] {
            let request = make_request(tag, len);
            let (expected, reply_len) = (mirror(&request).unwrap(), request.len() + len % 2);
            for style in 0..3 {
                let mut reply = vec![0xee; reply_len];
                let len = match style {
                    0 => share.request(&request, &mut reply, default_timeout()),
                    1 => share.request(&request, &mut reply, fixture.halt()),
                    _ => fixture.block_on(share.request_async(&request, &mut reply)),
                };
                let (message, rest) = reply.split_at(len.unwrap());
                assert!(message == expected && rest.iter().all(|&byte| byte == 0xee));
            }
            let done = share
                .call(create_transaction(fixture, &request, reply_len), fixture.halt())
                .unwrap();
            assert!(done.reply() == Ok(&expected));
            let again = fixture.block_on(share.call_async(done.transaction)).unwrap();
            assert!(again.reply() == Ok(&expected));
        }
    });
}

#[test]
fn many_are_in_flight_and_finish_in_any_order() {
    let reordered = std::cell::Cell::new(false);
    for_each_model(share, |fixture| {
        let mut share = open_share(fixture);
        let (mut next, mut tags) = (0, Vec::new());
        while tags.len() < 200 {
            while next < 200 {
                match share.submit(create_transaction(fixture, &make_request(next, 20), 64)) {
                    Ok(()) => next += 1,
                    Err(rejected) if rejected.error == Error::QueueFull => break,
                    Err(rejected) => panic!("{rejected}"),
                }
            }
            share.kick();
            let done = wait::block_on(&mut share, fixture.halt(), NineP::pop).unwrap();
            assert_eq!(done.reply().unwrap(), mirror(&done.transaction.request).unwrap());
            tags.push(Header::from_message(done.reply().unwrap()).unwrap().tag());
        }
        reordered.set(reordered.get() || !tags.is_sorted());
        tags.sort();
        assert!(tags.into_iter().eq(0..200));
        run_concurrent_requests(fixture, &share, 40, 64);
    });
    assert!(reordered.get());
}

#[test]
fn a_batch_stops_at_an_invalid_message_and_close_returns_the_rest() {
    let fixture = Fixture::mmio(share());
    let mut share = open_share(&fixture);
    let requests = [make_request(1, 4), make_request(2, 4), vec![0; 9], make_request(3, 4)];
    let mut transactions = requests.iter().map(|request| create_transaction(&fixture, request, 16));
    let rejected = share.submit_all(&mut transactions).unwrap_err();
    assert_eq!(rejected.error, RequestError::MessageSize.into());
    assert_eq!(*rejected.request.request, [0; 9]);
    assert_eq!(share.submit_all(&mut transactions).unwrap(), 1);
    let kick = share.prepare_kick().unwrap();
    share.device().ring(kick);
    fixture.settle();

    let (mut replies, mut unreaped) = (Vec::new(), Vec::new());
    assert_eq!(share.reap(2, |done| replies.push(done.reply().unwrap().to_vec())), Ok(2));
    assert_eq!(replies, [0, 1].map(|index| mirror(&requests[index]).unwrap()));
    assert_eq!(share.close(|transaction| unreaped.push(transaction.request.to_vec())), Ok(()));
    assert_eq!(unreaped, requests[3..]);
}

#[test]
fn tasks_wait_for_memory_when_it_is_short() {
    // The machine has memory for three of these.
    const REPLY_LEN: usize = 600 << 10;
    let fixture = Fixture::mmio(NinePDevice::new("share", |_| None));
    let mut share = open_share(&fixture);
    let mut reply = vec![0; REPLY_LEN];
    for tag in 0..4 {
        assert_eq!(
            share.request(&make_request(tag, 1), &mut reply, expire_after(9)),
            Err(Error::TimedOut)
        );
    }
    fixture.device.with(|host| host.set_server(mirror));
    run_concurrent_requests(&fixture, &share, 10, REPLY_LEN);
    let outcome =
        share.request(&make_request(0, 1), &mut vec![0; 4 * REPLY_LEN], default_timeout());
    assert_matches!(outcome, Err(Error::OutOfMemory { .. }));
}

#[test]
fn a_late_reply_reaches_no_one() {
    for_each_model(
        || NinePDevice::new("share", |_| None),
        |fixture| {
            let (mut share, mut reply) = (open_share(fixture), [0; 16]);
            assert_eq!(
                share.request(&make_request(1, 4), &mut reply, expire_after(20)),
                Err(Error::TimedOut)
            );
            let cancelled =
                Task::default().poll(pin!(share.request_async(&make_request(2, 4), &mut reply)));
            assert_eq!((cancelled, reply), (Poll::Pending, [0; 16]));
            fixture.device.with(|host| host.set_server(mirror));
            assert_eq!(share.request(&make_request(3, 9), &mut reply, default_timeout()), Ok(16));
            assert_eq!(reply[..], mirror(&make_request(3, 9)).unwrap());
            fixture.settle();
            assert!(share.pop().unwrap().is_none());
        },
    );
}

#[test]
fn an_invalid_reply_fails_one_call_and_returns_no_bytes() {
    let sized = |size: u32| [&size.to_le_bytes(), &message(117, 5, b"body")[4..]].concat();
    let fixture = Fixture::mmio(share());
    let (mut share, request) = (open_share(&fixture), make_request(5, 4));
    for (sent, outcome) in [
        (vec![], Err(Error::NoReply)),
        (sized(11)[..6].to_vec(), Err(Error::BadReply)),
        (sized(0), Err(Error::BadReply)),
        (sized(6), Err(Error::BadReply)),
        (sized(12), Err(Error::BadReply)),
        (sized(33), Err(Error::BadReply)),
        (sized(u32::MAX), Err(Error::BadReply)),
        (message(117, 0x0500, b"body"), Err(Error::BadReply)),
        (sized(7), Ok(7)),
        (sized(11), Ok(11)),
    ] {
        let (mut reply, len) = ([0xee; 32], outcome.unwrap_or(0));
        let expected = [&sent[..len], &reply[len..]].concat();
        fixture.device.with(|host| host.set_server(move |_| Some(sent.clone())));
        assert_eq!(share.request(&request, &mut reply, default_timeout()), outcome);
        assert_eq!(reply[..], expected);
        fixture.device.with(|host| host.set_server(mirror));
        assert_eq!(share.request(&request, &mut reply, default_timeout()), Ok(11));
    }
}

#[test]
fn an_invalid_length_is_rejected_and_never_shows_an_earlier_reply() {
    let model = Model::new(Interface::Mmio).personality(Personality::from(Fault::LengthTooLong));
    let fixture = Fixture::new(share(), model);
    let mut share = open_share(&fixture);
    let mut done = share
        .call(create_transaction(&fixture, &make_request(0x0505, 0), 7), default_timeout())
        .unwrap();
    assert!(matches!(done.reply(), Err(Error::BadLength { capacity: 7, .. })), "{done:?}");

    // The buffer holds a valid reply. The device writes all but its last byte, and claims more.
    fixture.device.with(|host| host.set_server(|request| Some(mirror(request)?[..6].to_vec())));
    let mut errors = Vec::new();
    for _ in 0..20 {
        done = share.call(done.transaction, default_timeout()).unwrap();
        errors.push(done.reply().unwrap_err());
    }
    assert!(errors.contains(&Error::BadReply), "no length was too long by exactly 1: {errors:?}");
}

#[test]
fn an_invalid_request_never_reaches_the_device() {
    let fixture = Fixture::mmio(share());
    let (mut share, valid) = (open_share(&fixture), make_request(1, 4));
    let malformed = Error::BadRequest(RequestError::MessageSize);
    for (request, reply_len, error) in [
        (&[][..], 16, malformed),
        (&[6, 0, 0, 0, 116, 0], 16, malformed),
        (&[0, 0, 0, 7, 116, 0, 0], 16, malformed),
        (&valid[..10], 16, malformed),
        (&[&valid[..], &[0]].concat(), 16, malformed),
        (&valid, 6, Error::BufferTooSmall { needed: 7 }),
    ] {
        assert_eq!(share.request(request, &mut vec![0; reply_len], default_timeout()), Err(error));
        assert_eq!(
            fixture.block_on(share.request_async(request, &mut vec![0; reply_len])),
            Err(error)
        );
        let rejected = share.submit(create_transaction(&fixture, request, reply_len)).unwrap_err();
        let unsent = share.call(rejected.request, default_timeout()).unwrap_err();
        assert_eq!((rejected.error, unsent.error), (error, error));
        assert_eq!(*unsent.request.unwrap().request, *request);
    }
    fixture.settle();
    assert_eq!(fixture.device.counters().requests, 0);

    let with = |options| {
        NineP::with_options(fixture.device.transport(), fixture.machine.platform(), options)
    };
    drop(share);
    let tiny = with(Options::new().queue_size(1));
    assert_eq!(tiny.err(), Some(Error::QueueTooSmall { entries: 1, needed: 2 }));
    let untagged = with(Options::new().without(MOUNT_TAG)).unwrap();
    assert_eq!(untagged.mount_tag(), Err(missing_features(DeviceType::NINE_P, MOUNT_TAG)));
}

#[test]
fn a_mount_tag_is_whole_or_refused_and_prints_as_text() {
    let max_tag = "t".repeat(128);
    for (sent, shown) in
        [(&b""[..], ""), (b"\x1b[2J\xff", r"\u{1b}[2J\xff"), (max_tag.as_bytes(), &max_tag)]
    {
        for_each_model(
            || NinePDevice::new(sent, mirror),
            |fixture| assert_eq!(open_share(fixture).mount_tag().unwrap().to_string(), shown),
        );
    }
    let fixture =
        Fixture::new(share(), Model::new(Interface::Mmio).personality(Fault::GarbageConfig));
    assert_eq!(open_share(&fixture).mount_tag(), Err(Error::NameTooLong { max_len: 255 }));
}
