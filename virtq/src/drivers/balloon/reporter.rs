//! Free page reporting (§5.5.6.7).

use core::fmt;

use crate::device::Setup;
use crate::dma::{Page, PageSpan};
use crate::queue::Writable;
use crate::wait::{self, forward_source};
use crate::wire::QueueIndex;
use crate::wire::balloon::{REPORTING_VQ, dense_reporting_vq};
use crate::{Error, Queue, Wait};

/// Lets the host discard the contents of free pages, which then return to the kernel with no deflation. The
/// [module](super) has an example.
///
/// Each page is dropped once the host has completed its report. Those that a timeout or a cancellation leaves with
/// the host are dropped by a later call, or after a confirmed reset.
pub struct Reporter<R>(Queue<Writable<PageSpan<R>>>);

impl<R: Page> Reporter<R> {
    /// Takes the first queue from the index that monitors use to the one that the standard gives.
    pub(super) fn new(setup: &mut Setup) -> Result<Self, Error> {
        let mut index = dense_reporting_vq(setup.offered_features());
        let mut queue = loop {
            match Queue::new(setup, index) {
                Err(Error::NoQueue(_)) if index != REPORTING_VQ => index = QueueIndex(index.0 + 1),
                result => break result?,
            }
        };
        queue.set_deferred_free();
        Ok(Self(queue))
    }

    /// Drops the pages whose reports are complete, and reports as many of `pages` as the queue takes. It returns
    /// `Some` once `pages` has ended and the host holds none.
    pub fn try_report(&mut self, pages: &mut impl Iterator<Item = R>) -> Result<Option<()>, Error> {
        while self.0.pop()?.is_some() {}
        self.0.device().check_cached_status()?;
        let result = pages
            .take(self.0.free_descriptor_count())
            .try_for_each(|page| Ok(self.0.submit(Writable(PageSpan::new(page)?))?));
        self.0.kick();
        result.map(|()| (self.0.in_flight() == 0).then_some(()))
    }

    /// Reports `pages`, and waits until all of them have been dropped.
    pub fn report(
        &mut self,
        pages: impl IntoIterator<Item = R>,
        wait: impl Wait,
    ) -> Result<(), Error> {
        let mut pages = pages.into_iter().fuse();
        wait::block_on(self, wait, |reporter| reporter.try_report(&mut pages))
    }

    /// As [`report`](Self::report), on any executor.
    pub async fn report_async(&mut self, pages: impl IntoIterator<Item = R>) -> Result<(), Error> {
        let mut pages = pages.into_iter().fuse();
        wait::await_on(self, |reporter| reporter.try_report(&mut pages)).await
    }
}

impl<R> fmt::Debug for Reporter<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reporter").field(&self.0).finish()
    }
}

forward_source!(Reporter<R: Page> => 0);
