//! Memory statistics (§5.5.6.3).

use zerocopy::IntoBytes;

use crate::device::Setup;
use crate::queue::SerialQueue;
use crate::wait::{self, forward_source};
use crate::wire::balloon::{STATSQ, Stat};
use crate::{Error, Wait};

/// Enough for every tag that Linux sends.
const INITIAL_CAPACITY: usize = 16 * size_of::<Stat>();

/// Answers the host's requests for memory statistics. The [module](super) has an example.
///
/// The host makes a request by completing the previous answer, so the first request is pending from the start.
#[derive(Debug)]
pub struct Statistics(SerialQueue);

impl Statistics {
    pub(super) fn new(setup: &mut Setup) -> Result<Self, Error> {
        SerialQueue::new(setup, STATSQ, INITIAL_CAPACITY).map(Self)
    }

    /// Whether the host has a request that [`send`](Self::send) has not answered.
    pub fn is_requested(&mut self) -> Result<bool, Error> {
        self.0.pop()?;
        Ok(self.0.is_idle())
    }

    /// Waits until [`is_requested`](Self::is_requested).
    pub fn wait_for_request(&mut self, wait: impl Wait) -> Result<(), Error> {
        wait::block_on(self, wait, Self::poll_request)
    }

    /// As [`wait_for_request`](Self::wait_for_request), on any executor.
    pub async fn wait_for_request_async(&mut self) -> Result<(), Error> {
        wait::await_on(self, Self::poll_request).await
    }

    fn poll_request(&mut self) -> Result<Option<()>, Error> {
        Ok(self.is_requested()?.then_some(()))
    }

    /// Answers the request, with the same tags each time. It never waits, and fails with
    /// [`Error::StatisticsNotRequested`] if there is no request.
    pub fn send<const N: usize>(&mut self, statistics: [Stat; N]) -> Result<(), Error> {
        let device = wait::Source::device(self);
        device.check_cached_status()?;
        let statistics = device.byte_order().convert(statistics);
        self.is_requested()?.ok_or(Error::StatisticsNotRequested)?;
        self.0.reserve(size_of_val(&statistics))?;
        self.0.send(statistics.as_bytes(), 0)?;
        // The host keeps the buffer until its next request, which may never come.
        self.0.skip_drain();
        Ok(())
    }
}

forward_source!(Statistics => 0);
