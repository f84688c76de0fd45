//! The calls that give a scanout a framebuffer.

use super::driver::Gpu;
use super::framebuffer::{Framebuffer, SharedBacking, import_segments};
use super::resource::{Backing, Resource};
use super::screen::Screen;
use crate::dma::{AsSpan, PlatformBox};
use crate::logging::log_errors;
use crate::wire::gpu::{Scanout, Size};
use crate::{Error, Wait, wait};

impl Gpu {
    /// Gives a scanout a [`Framebuffer`] the size of its monitor, as
    /// [`export_framebuffer`](Self::export_framebuffer) does, and at least 16 pixels each way.
    pub fn fit_framebuffer(
        &mut self,
        scanout: Scanout,
        wait: impl Wait,
    ) -> Result<Framebuffer, Error> {
        wait::block_on(self, wait, |gpu| gpu.try_monitor(scanout))?;
        let size = self.screen(scanout)?.0.get_fitted_size()?;
        self.export_framebuffer(scanout, size)
    }

    /// Returns a scanout's [`Framebuffer`] if it has one of `size`, and otherwise replaces its frame with a
    /// new, black one. The next [`flush`](Self::flush) displays it.
    ///
    /// The scanout then has no canvas: until [`turn_off`](Self::turn_off), calls that return one fail with
    /// [`GpuError::Shared`](crate::GpuError::Shared).
    pub fn export_framebuffer(
        &mut self,
        scanout: Scanout,
        size: Size,
    ) -> Result<Framebuffer, Error> {
        log_errors!(GPU, {
            let (screen, device) = self.screen(scanout)?;
            if let Some(Resource { backing: Backing::Shared(backing), .. }) =
                screen.resource_mut(screen.frame)
                && let Some(framebuffer) = backing.framebuffer().filter(|old| old.size() == size)
            {
                return Ok(framebuffer.clone());
            }
            let framebuffer = Framebuffer::new(device.platform(), size)?;
            self.set_shared_frame(scanout, size, framebuffer.to_backing()?)?;
            Ok(framebuffer)
        })
    }

    /// Replaces a scanout's frame with one in the kernel's own memory, which is otherwise like a
    /// [`Framebuffer`]. The image runs through `segments` in order, and they may have any lengths and addresses.
    ///
    /// The driver drops the segments once the host can no longer read them: in the flush after the frame is
    /// replaced or turned off, or at a confirmed reset. So a type that holds a [`RawSpan`](crate::dma::RawSpan)
    /// and implements [`AsSpan`] can free its page in `Drop`. The driver cannot bounce or clean such a span,
    /// so its memory must be coherent for the device.
    ///
    /// ```no_run
    /// use virtq::gpu::{Scanout, Size};
    /// use virtq::{DeviceAddress, Error, Gpu, dma::RawSpan};
    ///
    /// /// # Safety
    /// ///
    /// /// `frames` are the physical addresses of pages that are never freed.
    /// unsafe fn show_pages(gpu: &mut Gpu, frames: &[u64; 300]) -> Result<(), Error> {
    ///     // SAFETY: the caller's guarantee.
    ///     let pages = frames.iter().map(|&frame| unsafe { RawSpan::new(DeviceAddress::new(frame), 4096) });
    ///     gpu.import_framebuffer(Scanout(0), Size::new(640, 480), pages)?;
    ///     gpu.flush(virtq::Spin)
    /// }
    /// ```
    pub fn import_framebuffer<S: AsSpan + Send + Sync>(
        &mut self,
        scanout: Scanout,
        size: Size,
        segments: impl IntoIterator<Item = S, IntoIter: ExactSizeIterator>,
    ) -> Result<(), Error> {
        log_errors!(GPU, {
            let backing = import_segments(self.device().platform(), size, segments.into_iter())?;
            self.set_shared_frame(scanout, size, backing)
        })
    }

    fn set_shared_frame(
        &mut self,
        scanout: Scanout,
        size: Size,
        backing: PlatformBox<dyn SharedBacking>,
    ) -> Result<(), Error> {
        self.screen(scanout)?.0.replace_frame(Resource::new(Backing::Shared(backing), size));
        self.damage_shared_frames =
            Some(|screens| screens.iter_mut().for_each(Screen::damage_shared_frame));
        Ok(())
    }
}
