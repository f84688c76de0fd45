//! Spinning, halting and deadlines.

use std::time::Duration;

use virtq::dma::Usage;
use virtq::queue::{Exchange, Readable};
use virtq::wire::{InterruptCause, QueueIndex};
use virtq::{Error, Halt, Options, Queue, RequestError, Spin, Wait};
use virtq_emu::{Attached, Device, Machine};
use virtq_tests::{
    EchoDevice, EchoRequest, PausableDevice, TIMEOUT, TrackingPlatform, check_echo,
    create_echo_request, expire_after, ring_options, start_setup,
};

pub fn exchange<D: Device>(
    device: &Attached<D>,
    platform: &TrackingPlatform,
    options: Options,
) -> Exchange<EchoRequest> {
    let mut setup = start_setup(device.transport(), platform.clone(), options);
    let exchange = Exchange::new(&mut setup, QueueIndex(0)).unwrap();
    setup.finish().unwrap();
    exchange
}

#[test]
fn spinning_asks_for_no_interrupts_and_halting_gets_one_for_each_sleep() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (
            machine.attach_mmio(PausableDevice::paused(EchoDevice)),
            TrackingPlatform::new(&machine),
        );
        let mut exchange = exchange(&device, &platform, options);
        let interrupts = exchange.device().interrupts();
        device.with(|pausable| pausable.is_running = true);
        assert_eq!(check_echo(exchange.call(create_echo_request(&platform, 9), Spin).unwrap()), 9);
        assert_eq!(device.counters().interrupts, 0);
        for number in 1..=3 {
            device.with(|pausable| pausable.is_running = false);
            let halt = Halt(|| {
                device.with(|pausable| pausable.is_running = true);
                assert!(device.wait_for_interrupt(Duration::ZERO), "it would sleep for ever");
                assert_eq!(interrupts.handle(), InterruptCause::QUEUE);
            });
            assert_eq!(
                check_echo(exchange.call(create_echo_request(&platform, number), halt).unwrap()),
                number
            );
            assert_eq!(device.counters().interrupts, u64::from(number));
        }
        device.assert_no_violations();
    }
}

#[test]
fn a_completion_from_before_the_arming_is_not_slept_on() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let halt = Halt(|| panic!("no interrupt will come"));
        let done =
            exchange(&device, &platform, options).call(create_echo_request(&platform, 1), halt);
        assert_eq!(check_echo(done.unwrap()), 1);
    }
}

#[test]
fn halting_keeps_up_with_a_device_on_another_thread() {
    let machine = Machine::threaded();
    for options in ring_options() {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let mut exchange = exchange(&device, &platform, options.queue_size(4));
        for number in 0..200 {
            let halt =
                Halt(|| assert!(device.wait_for_interrupt(TIMEOUT), "an interrupt was lost"));
            assert_eq!(
                check_echo(exchange.call(create_echo_request(&platform, number), halt).unwrap()),
                number
            );
        }
        device.assert_no_violations();
    }
}

#[test]
fn a_completion_between_the_last_poll_and_the_acknowledgement_is_not_lost() {
    let machine = Machine::new();
    for options in ring_options() {
        let device = machine.attach_mmio(EchoDevice);
        let mut setup = start_setup(device.transport(), machine.platform(), options);
        let mut queue = Queue::new(&mut setup, QueueIndex(0)).unwrap();
        let interrupts = setup.finish().unwrap().interrupts();
        assert!(!queue.arm());
        for number in 0..2 {
            assert_eq!(queue.pop().unwrap().map(check_echo), (number == 1).then_some(0));
            queue.submit(create_echo_request(&machine.platform(), number)).unwrap();
            queue.kick();
            device.step();
        }
        assert_eq!(interrupts.handle(), InterruptCause::QUEUE);
        assert!(device.pending_interrupt().is_empty() && queue.arm());
        assert_eq!(queue.pop().unwrap().map(check_echo), Some(1));
    }
}

#[test]
fn a_late_reply_reaches_no_one_and_is_freed() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (
            machine.attach_mmio(PausableDevice::paused(EchoDevice)),
            TrackingPlatform::new(&machine),
        );
        let mut exchange = exchange(&device, &platform, options.queue_size(4));
        let mut kept = Vec::new();
        for number in 0..10 {
            let failure =
                exchange.call(create_echo_request(&platform, number), expire_after(4)).unwrap_err();
            assert_eq!(failure.error, Error::TimedOut);
            kept.push(failure.request.is_none());
        }
        // The device keeps what fitted in the queue, and the rest come straight back.
        let held = kept.iter().take_while(|&&kept| kept).count();
        assert!((held == 2 || held == 4) && !kept[held..].contains(&true));
        assert_eq!(platform.live_count_for(Usage::Buffer), 2 * held);
        device.with(|pausable| pausable.is_running = true);
        assert_eq!(
            check_echo(exchange.call(create_echo_request(&platform, 99), Spin).unwrap()),
            99
        );
        assert!(exchange.pop().unwrap().is_none());
        assert_eq!(platform.live_count_for(Usage::Buffer), 0);
        assert_eq!(device.counters().requests, held as u64 + 1);
    }
}

#[test]
fn polling_goes_past_late_replies_and_keeps_what_a_call_reaped() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (
            machine.attach_mmio(PausableDevice::paused(EchoDevice)),
            TrackingPlatform::new(&machine),
        );
        let mut exchange = exchange(&device, &platform, options.queue_size(64));
        exchange.call(create_echo_request(&platform, 98), expire_after(4)).unwrap_err();
        exchange
            .submit_all(&mut (0..20).map(|number| create_echo_request(&platform, number)))
            .unwrap();
        exchange.kick();
        device.with(|pausable| pausable.is_running = true);
        device.step();
        assert_eq!(exchange.pop().unwrap().map(check_echo), Some(0));
        assert_eq!(
            check_echo(exchange.call(create_echo_request(&platform, 99), Spin).unwrap()),
            99
        );
        assert!(exchange.arm());
        let mut numbers = Vec::new();
        assert_eq!(exchange.reap(9, |done| numbers.push(check_echo(done))), Ok(9));
        exchange.close(|(Readable(request), _)| numbers.push(request[0].into())).unwrap();
        assert!(numbers.into_iter().eq(1..20));
        assert_eq!(platform.live_count(), 0);
    }
}

#[test]
fn a_call_that_can_never_be_sent_comes_back_at_once() {
    let machine = Machine::new();
    let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
    let mut exchange = exchange(&device, &platform, Options::new().queue_size(1));
    let failure = exchange.call(create_echo_request(&platform, 1), Spin).unwrap_err();
    assert_eq!(
        (failure.error, failure.request.is_some()),
        (RequestError::TooManySpans.into(), true)
    );
}

#[test]
fn every_wait_ends_when_the_device_needs_a_reset() {
    let machine = Machine::new();
    let waits: [fn() -> Box<dyn Wait>; 3] =
        [|| Box::new(Spin), || Box::new(Halt(|| ())), || Box::new(expire_after(4))];
    for wait in waits {
        let (device, platform) = (
            machine.attach_mmio(PausableDevice::paused(EchoDevice)),
            TrackingPlatform::new(&machine),
        );
        let mut exchange = exchange(&device, &platform, Options::new());
        device.with(|pausable| pausable.should_fail = true);
        let first = exchange.call(create_echo_request(&platform, 1), &mut *wait()).unwrap_err();
        let second = exchange.call(create_echo_request(&platform, 2), &mut *wait()).unwrap_err();
        assert_eq!((first.error, first.request.is_some()), (Error::NeedsReset, false));
        assert_eq!((second.error, second.request.is_some()), (Error::NeedsReset, true));
    }
}
