//! What the `registers` target needs to know about a device type.

use arbitrary::Arbitrary;
use virtq::{Error, Options, Platform, Transport};
use virtq_emu::Device;
use virtq_emu::fuzz::{FuzzInput, ServedRequest};

use super::context::DriverContext;

/// Our model and our driver for one device type. The value is their configuration, which is read from
/// the input and stays the same across a recovery.
pub trait DeviceTarget: for<'a> Arbitrary<'a> + Copy {
    type Model: Device;
    type Driver;

    fn new_model(self) -> Self::Model;

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Self::Driver, Error>;

    fn get_device(driver: &Self::Driver) -> &virtq::device::Device;

    /// Calls `driver` as `input` selects, and drops it. Each result goes to `context`.
    fn run_operations(
        self,
        driver: Self::Driver,
        context: &DriverContext<'_, Self::Model>,
        input: &mut FuzzInput<'_>,
    );

    /// Valid requests, which `fuzz::device` mutates.
    fn sample_requests(self) -> Vec<Vec<u8>>;

    /// Returns the callback for each request that the model completes under `fuzz::device`.
    fn request_checker() -> impl FnMut(ServedRequest<'_, Self::Model>) {
        |_| {}
    }
}
