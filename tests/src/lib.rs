//! The fixture, mocks and executors that the tests, the loom models, the fuzzers and the benchmarks share.

mod devices;
mod executor;
mod fake_transport;
mod fixture;
mod heap;
mod intercepted_mmio;
mod mock_device_ring;
mod pool;
pub mod raw_driver;
mod tracking_platform;
pub mod violations;
mod wait;

pub use devices::{
    EchoDevice, EchoRequest, PausableDevice, StubDisk, check_echo, create_echo_request, start_setup,
};
pub use executor::{Executor, Task, block_on, poll_and_cancel};
pub use fake_transport::{FakeTransport, ring_features};
pub use fixture::{Fixture, connect_interrupt, for_each_model, models, random_bytes, ring_options};
pub use heap::{CountingAllocator, HeapUse, heap_use};
pub use intercepted_mmio::InterceptedMmio;
pub use mock_device_ring::MockDeviceRing;
pub use pool::PoolInMachine;
pub use tracking_platform::TrackingPlatform;
pub use wait::{TIMEOUT, default_timeout, expire_after, halt_with_timeout};

/// The error for a device of `device_type` that lacks `features`.
pub fn missing_features(device_type: virtq::DeviceType, features: virtq::Features) -> virtq::Error {
    virtq::Error::MissingFeatures { device_type, features }
}

/// Runs the examples in the guide to testing a driver.
#[cfg(doctest)]
#[doc = include_str!("../../docs/testing-your-driver.md")]
struct TestingYourDriver;

/// Runs the examples in the guide to monitor presets.
#[cfg(doctest)]
#[doc = include_str!("../../docs/monitors.md")]
struct Monitors;

/// Runs the example in the guide to the device-side queue.
#[cfg(all(doctest, target_pointer_width = "64"))]
#[doc = include_str!("../../docs/device-queue.md")]
struct DeviceQueue;

/// Compiles the examples in the guide to embedding, and its reference pages.
#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
#[doc = include_str!("../../docs/discovery.md")]
#[doc = include_str!("../../docs/platforms.md")]
#[doc = include_str!("../../docs/writing-a-driver.md")]
struct Embedding;

/// Compiles the examples on the two crates' pages in a registry.
#[cfg(doctest)]
#[doc = include_str!("../../virtq/README.md")]
#[doc = include_str!("../../virtq-emu/README.md")]
struct Packages;
