//! Pages of the kernel's own, named by guest-physical address.

use super::PAGE_SIZE;
use super::buffer::{AsSpan, Span};
use crate::Error;
use crate::wire::DeviceAddress;

/// The owner of one page from the kernel's allocator, for a [`Balloon`](crate::Balloon), whose module has an
/// example. Dropping it returns the page to the kernel.
///
/// # Safety
///
/// The value owns `SIZE` bytes of RAM at `physical_address`, which never changes, on the machine whose balloon it
/// is given to. Until it is dropped, nothing else uses those bytes, and the host may replace them with any others.
pub unsafe trait Page: Send + 'static {
    /// The size in bytes: a multiple of 4096, up to 1 GiB.
    const SIZE: usize = PAGE_SIZE;

    /// The guest-physical address, which is a multiple of 4096. An IOMMU does not translate it.
    fn physical_address(&self) -> u64;
}

/// A page for a descriptor to name, on a platform whose device addresses are physical ones.
pub(crate) struct PageSpan<P>(P);

impl<P: Page> PageSpan<P> {
    /// `P::SIZE`, in units of 4096 bytes.
    pub(crate) const FRAME_COUNT: u32 = {
        assert!(
            P::SIZE != 0 && P::SIZE.is_multiple_of(PAGE_SIZE) && P::SIZE <= 1 << 30,
            "`Page::SIZE` must be a multiple of 4096, up to 1 GiB"
        );
        (P::SIZE / PAGE_SIZE) as u32
    };

    pub(crate) fn new(page: P) -> Result<Self, Error> {
        match page.physical_address() {
            address if address.is_multiple_of(PAGE_SIZE as u64) => Ok(Self(page)),
            address => Err(Error::UnusablePage(address)),
        }
    }

    pub(crate) fn physical_address(&self) -> u64 {
        self.0.physical_address()
    }
}

impl<P: Page> AsSpan for PageSpan<P> {
    fn as_span(&mut self) -> Span<'_> {
        let (address, len) = (self.physical_address(), Self::FRAME_COUNT * PAGE_SIZE as u32);
        // SAFETY: the page owns these bytes, and lets the host replace them.
        unsafe { Span::from_raw(DeviceAddress::new(address), len) }
    }
}
