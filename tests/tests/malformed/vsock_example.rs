//! The example fuzz target's device, on seeded cases.

#[path = "../../../examples/virtio-vsock-fuzz/src/lib.rs"]
mod example;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use virtq::wire::RingFormat;
use virtq_emu::guest::malformed::{DeviceRunner, Framing};

/// The example panics if `virtio-vsock` rejects a valid packet.
#[test]
fn every_valid_packet_parses_and_most_reach_the_payload() {
    for queue in [0, 1] {
        let counts = Arc::new([const { AtomicUsize::new(0) }; 2]);
        let device_counts = Arc::clone(&counts);
        let runner = DeviceRunner::new(move |memory, plan| {
            device_counts[0].fetch_add(plan.valid_count(), Ordering::Relaxed);
            device_counts[1].fetch_add(example::serve_queue(memory, plan), Ordering::Relaxed);
        });
        let runner = runner.with_timeout(Duration::from_secs(60));
        runner.run(&example::create_generator(queue), 0..150).unwrap();
        let [valid_count, payload_count] =
            counts.each_ref().map(|count| count.load(Ordering::Relaxed));
        assert!(valid_count > 150 && 2 * payload_count > valid_count, "{counts:?}");
    }
}

#[test]
fn virtio_vsock_rejects_a_header_or_a_payload_in_two_descriptors() {
    let runner = DeviceRunner::new(|memory, plan| _ = example::serve_queue(memory, plan));
    let runner = runner.with_timeout(Duration::from_secs(60));
    for framing in [Framing::SplitHeader, Framing::SplitPayload] {
        let case = example::create_generator(1).generate_valid(RingFormat::Split, framing).unwrap();
        let message = runner.replay(&case).unwrap_err().to_string();
        assert!(message.contains("rejected: Err(DescriptorLengthTooSmall)"), "{message}");
    }
}
