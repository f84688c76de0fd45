//! What safe code can do to an exchange: panic in a request's methods, and move pipelines between threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use virtq::dma::Bounce;
use virtq::queue::{Chain, Exchange, Request, Tagged};
use virtq::wire::QueueIndex;
use virtq::{Options, Spin, wait};
use virtq_emu::Machine;
use virtq_tests::{EchoDevice, EchoRequest, check_echo, create_echo_request, start_setup};

/// A request whose `describe` panics once after `should_panic` is set.
struct PanickingRequest {
    message: EchoRequest,
    should_panic: Arc<AtomicBool>,
}

impl Request for PanickingRequest {
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        assert!(!self.should_panic.swap(false, Relaxed), "should_panic is set");
        self.message.describe(chain);
    }
}

type NewRequest<'a> = &'a dyn Fn(u32) -> PanickingRequest;

/// Each way to take a completion. Under `Bounce`, that describes the request again.
const PANIC_AT_COMPLETION: [fn(&mut Exchange<PanickingRequest>, NewRequest<'_>, &AtomicBool); 3] = [
    |exchange, new_request, should_panic| {
        exchange.submit(new_request(0)).unwrap();
        exchange.kick();
        should_panic.store(true, Relaxed);
        let _ = wait::block_on(exchange, Spin, Exchange::pop);
    },
    |exchange, new_request, should_panic| {
        exchange.submit(new_request(0)).unwrap();
        // The call collects the polled request's completion too.
        exchange.call(new_request(0), Spin).unwrap();
        should_panic.store(true, Relaxed);
        let _ = exchange.pop();
    },
    |exchange, new_request, should_panic| {
        let mut pipeline = exchange.pipeline();
        pipeline.start(|_| Ok(new_request(0)), Spin).unwrap();
        should_panic.store(true, Relaxed);
        let _ = pipeline.finish(Spin);
    },
];

#[test]
fn a_panic_at_completion_leaves_an_entry_for_each_later_request() {
    const DEPTH: u16 = 4;
    for panic_at_completion in PANIC_AT_COMPLETION {
        let machine = Machine::new();
        let (device, platform) = (machine.attach_mmio(EchoDevice), Bounce(machine.platform()));
        let mut setup =
            start_setup(device.transport(), platform.clone(), Options::new().queue_size(DEPTH));
        let mut exchange = Exchange::new(&mut setup, QueueIndex(0)).unwrap();
        setup.finish().unwrap();
        let should_panic = Arc::new(AtomicBool::new(false));
        let new_request = |number| PanickingRequest {
            message: create_echo_request(&platform, number),
            should_panic: Arc::clone(&should_panic),
        };

        for _ in 0..DEPTH {
            let action = || panic_at_completion(&mut exchange, &new_request, &should_panic);
            catch_unwind(AssertUnwindSafe(action)).unwrap_err();
        }

        (0..DEPTH).for_each(|number| exchange.submit(new_request(number.into())).unwrap());
        exchange.kick();
        for expected in 0..DEPTH {
            let done = wait::block_on(&mut exchange, Spin, Exchange::pop).unwrap();
            assert_eq!(check_echo(done.map(|request| request.message)), u32::from(expected));
        }
    }
}

/// Its inherent `is_send` hides the trait's if `T` is `Send`.
struct SendProbe<T>(T);

impl<T: Send> SendProbe<T> {
    fn is_send(&self) -> bool {
        true
    }
}

trait NotSend {
    fn is_send(&self) -> bool {
        false
    }
}

impl<T> NotSend for SendProbe<T> {}

/// A pipeline drops the exchange's abandoned requests as they complete, on its own thread.
#[test]
fn a_pipeline_is_send_only_if_the_requests_of_its_exchange_are() {
    let machine = Machine::new();
    let device = machine.attach_mmio(EchoDevice);
    let mut setup = start_setup(device.transport(), machine.platform(), Options::new());
    let mut send: Exchange<EchoRequest> = Exchange::new(&mut setup, QueueIndex(0)).unwrap();
    let mut not_send: Exchange<Tagged<EchoRequest, Rc<()>>> =
        Exchange::new(&mut setup, QueueIndex(1)).unwrap();

    assert!(SendProbe(send.pipeline::<EchoRequest>()).is_send());
    assert!(SendProbe(send.pipeline_async::<EchoRequest>()).is_send());
    assert!(!SendProbe(not_send.pipeline::<EchoRequest>()).is_send());
    assert!(!SendProbe(not_send.pipeline_async::<EchoRequest>()).is_send());
}
