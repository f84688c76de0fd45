//! The models.
//!
//! None spins. The first five make a fixed number of calls, and account afterwards for whatever
//! those missed. The last two sleep, so a lost notification is a deadlock. A full barrier also
//! acquires and releases, and would hide the loss of a weaker one, so the first three reach none.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Context, Wake, Waker};

use loom::sync::Notify;
use loom::sync::atomic::AtomicBool;
use virtq::mem::Barrier;
use virtq::queue::Exchange;
use virtq::wire::QueueIndex;
use virtq::{Features, Halt};

use crate::access::{self, Loom};
use crate::fixture::{
    Device, Driver, Fixture, Request, check_reply, fill_request, reap_replies, serve_requests,
};

/// A model, and how it is run.
pub struct Model {
    pub name: &'static str,
    pub run: fn(&Fixture),
    /// The barriers whose loss it is meant to show.
    pub guards: &'static [Barrier],
    /// Whether it also runs from the end of the ring.
    pub wraps: bool,
    /// The most preemptions in an execution that loom explores, if there is a limit.
    pub preemptions: Option<usize>,
}

const fn exhaustive(name: &'static str, run: fn(&Fixture), guards: &'static [Barrier]) -> Model {
    Model { name, run, guards, wraps: true, preemptions: None }
}

const fn sleeping(name: &'static str, run: fn(&Fixture)) -> Model {
    Model { name, run, guards: &[Barrier::Full], wraps: false, preemptions: Some(2) }
}

const RELEASE_ACQUIRE: &[Barrier] = &[Barrier::Release, Barrier::Acquire];

pub const MODELS: [Model; 7] = [
    exhaustive("publication", publication, RELEASE_ACQUIRE),
    exhaustive("completion", completion, RELEASE_ACQUIRE),
    exhaustive("reuse", reuse, RELEASE_ACQUIRE),
    exhaustive("lost-kick", lost_kick, &[Barrier::Full]),
    exhaustive("lost-interrupt", lost_interrupt, &[Barrier::Full]),
    sleeping("blocking", blocking),
    sleeping("async", two_tasks),
];

fn submit(driver: &mut Driver, request: Request, number: u16) {
    driver.submit(fill_request(request, number)).expect("the ring has free descriptors");
}

/// The device sees the whole of a batch or none of it: descriptors, indirect tables and payloads.
fn publication(fixture: &Fixture) {
    let (mut driver, mut device, threads) = fixture.create_ring();
    let [first, second] = [fixture.create_request(), fixture.create_request()];
    let (mut driver, (mut device, mut seen)) = threads.run(
        move || {
            let mut batch = [fill_request(first, 1), fill_request(second, 2)].into_iter();
            driver.submit_all(&mut batch).expect("the ring has free descriptors");
            driver
        },
        move || {
            let seen = [serve_requests(&mut device, 1), serve_requests(&mut device, 2)].concat();
            (device, seen)
        },
    );
    seen.extend(serve_requests(&mut device, 2));
    assert_eq!(seen, [1, 2], "the device read wrong requests");
    assert_eq!(reap_replies(&mut driver, 2), [1, 2]);
}

/// The driver sees each reply and its length, and may then write to both buffers. In order, one
/// entry completes both requests; otherwise they complete one at a time, in reverse.
fn completion(fixture: &Fixture) {
    let (mut driver, mut device, threads) = fixture.create_ring();
    submit(&mut driver, fixture.create_request(), 1);
    submit(&mut driver, fixture.create_request(), 2);
    let in_order = fixture.variant.features.contains(Features::IN_ORDER);
    let ((mut driver, mut seen), ()) = threads.run(
        move || {
            let seen = [reap_replies(&mut driver, 1), reap_replies(&mut driver, 2)].concat();
            (driver, seen)
        },
        move || {
            if in_order {
                serve_requests(&mut device, 2);
            } else {
                device.hold_completions();
                serve_requests(&mut device, 2);
                device.held_completions().reverse();
                device.release_completions(1);
                device.release_completions(1);
            }
        },
    );
    seen.extend(reap_replies(&mut driver, 2));
    assert_eq!(seen, if in_order { [1, 2] } else { [2, 1] }, "the driver reaped wrong requests");
}

/// In a full ring, the driver reuses a request's entries, table and buffers as soon as it has them
/// back, while the device is still at work.
fn reuse(fixture: &Fixture) {
    let (mut driver, mut device, threads) = fixture.create_ring();
    submit(&mut driver, fixture.create_request(), 1);
    submit(&mut driver, fixture.create_request(), 2);
    let ((mut driver, reused), (mut device, mut seen)) = threads.run(
        move || {
            let done = driver.pop().expect("the driver saw an invalid ring");
            let reused = done.map(|done| submit(&mut driver, check_reply(done), 3)).is_some();
            (driver, reused)
        },
        move || {
            let seen = [serve_requests(&mut device, 1), serve_requests(&mut device, 2)].concat();
            (device, seen)
        },
    );
    seen.extend(serve_requests(&mut device, 2));
    let (submitted, unreaped) =
        if reused { (&[1, 2, 3][..], [2, 3]) } else { (&[1, 2][..], [1, 2]) };
    assert_eq!(seen, submitted, "the device read wrong requests");
    assert_eq!(reap_replies(&mut driver, 2), unreaped);
}

/// A device that arms and finds nothing is kicked for the first request that it has not served.
fn lost_kick(fixture: &Fixture) {
    let (mut driver, mut device, threads) = fixture.create_ring();
    let requests = [(fixture.create_request(), 1), (fixture.create_request(), 2)];
    let ((_driver, kicks), (served, sleeps)) = threads.run(
        move || {
            let kicks = requests.map(|(request, number)| {
                submit(&mut driver, request, number);
                driver.prepare_kick().is_some()
            });
            (driver, kicks)
        },
        move || (serve_requests(&mut device, 1).len(), !device.arm()),
    );
    assert!(!sleeps || kicks[served], "a kick was lost");
}

/// A driver that arms and finds nothing is interrupted for the first request that it has not reaped.
fn lost_interrupt(fixture: &Fixture) {
    let (mut driver, mut device, threads) = fixture.create_ring();
    submit(&mut driver, fixture.create_request(), 1);
    submit(&mut driver, fixture.create_request(), 2);
    let ((reaped, sleeps, _driver), interrupts) = threads.run(
        move || (reap_replies(&mut driver, 1).len(), !driver.arm(), driver),
        move || {
            [1, 2].map(|number| {
                assert_eq!(serve_requests(&mut device, 1), [number]);
                device.needs_interrupt()
            })
        },
    );
    assert!(!sleeps || interrupts[reaped], "an interrupt was lost");
}

/// An exchange on a ring of two entries, and a device that sleeps between its two requests.
/// `interrupt` is what that device calls. Without indirect tables, one request fills the ring.
fn run_exchange<I: Fn() + 'static>(
    fixture: &Fixture,
    interrupt: impl FnOnce(&Exchange<Request, Loom>) -> I,
    driver: impl FnOnce(&mut Exchange<Request, Loom>, [Request; 2]) + 'static,
) {
    let doorbell = Arc::new(Notify::new());
    let notifier = Arc::clone(&doorbell);
    let notify = move || {
        if access::is_tracing() {
            notifier.notify();
        }
    };
    let (mut exchange, device, threads) =
        fixture.create_ring_of(2, notify, Exchange::with_memory_access);
    let (requests, interrupt) =
        ([fixture.create_request(), fixture.create_request()], interrupt(&exchange));
    threads.run(
        move || {
            driver(&mut exchange, requests);
            exchange
        },
        move || serve_two(device, &doorbell, interrupt),
    );
}

fn serve_two(mut device: Device, doorbell: &Notify, interrupt: impl Fn()) {
    let mut served = 0;
    while served < 2 {
        if !device.arm() {
            doorbell.wait();
        }
        device.disarm();
        served += serve_requests(&mut device, 2).len();
        if device.needs_interrupt() {
            interrupt();
        }
    }
}

/// Two blocking calls end, with both sides asleep whenever they may be.
fn blocking(fixture: &Fixture) {
    let line = Arc::new(Notify::new());
    let raised = Arc::clone(&line);
    run_exchange(
        fixture,
        |_| move || raised.notify(),
        move |exchange, requests| {
            for (request, number) in requests.into_iter().zip(1..) {
                let done = exchange.call(fill_request(request, number), Halt(|| line.wait()));
                check_reply(done.expect("the call failed"));
            }
        },
    );
}

/// A task's flag, and the executor's notifier.
struct Task(AtomicBool, Arc<Notify>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        // A cancelled call wakes the next, and loom cannot be entered while a failure unwinds.
        if std::thread::panicking() {
            return;
        }
        // Loom does not order a plain store against a racing swap.
        self.0.swap(true, AcqRel);
        self.1.notify();
    }
}

/// Two `async` calls end, on an executor that polls a task only when it has been woken. The
/// interrupt handler runs on the device's thread, as it would on another core.
fn two_tasks(fixture: &Fixture) {
    run_exchange(
        fixture,
        |exchange| {
            let interrupts = exchange.device().interrupts();
            move || interrupts.handle_queue(QueueIndex(0))
        },
        |exchange, [first, second]| {
            let call = async |request, number| {
                check_reply(
                    exchange
                        .call_async(fill_request(request, number))
                        .await
                        .expect("the call failed"),
                );
            };
            let notifier = Arc::new(Notify::new());
            let task = || Arc::new(Task(AtomicBool::new(true), Arc::clone(&notifier)));
            let (first, second) = (pin!(call(first, 1)), pin!(call(second, 2)));
            let mut running = vec![(first, task()), (second, task())];
            loop {
                running.retain_mut(|(future, task)| {
                    let waker = Waker::from(Arc::clone(task));
                    !task.0.swap(false, AcqRel)
                        || future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
                });
                if running.is_empty() {
                    break;
                }
                notifier.wait();
            }
        },
    );
}
