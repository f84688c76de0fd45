//! Requesting a monitor's EDID.

use zerocopy::IntoBytes;

use super::command::validate_response;
use super::driver::{Caller, EdidQuery, Gpu};
use super::edid::Edid;
use crate::dma::PlatformBox;
use crate::logging::log_errors;
use crate::wire::Le32;
use crate::wire::gpu::{EDID, GetEdid, Header, RespEdid, Scanout};
use crate::{DeviceType, Error, GpuError, Wait, wait};

impl Gpu {
    /// The EDID of a scanout's monitor, which lists its modes. Request it again after a
    /// [change](Self::has_changed). It needs the `EDID` feature, and the first call allocates about 2 KiB.
    ///
    /// ```
    /// use virtq::gpu::{Scanout, Size};
    /// # use virtq::Spin;
    /// # let machine = virtq_emu::Machine::new();
    /// # let device = machine.attach_mmio(virtq_emu::GpuDevice::new(1280, 800));
    /// # let mut gpu = virtq::Gpu::new(device.transport(), machine.platform())?;
    ///
    /// let edid = gpu.edid(Scanout(0), Spin)?;
    /// assert_eq!(edid.preferred_mode().unwrap().to_string(), "1280x800@60");
    /// let smallest = edid.modes().map(|mode| mode.size).min_by_key(|size| size.width).unwrap();
    /// assert_eq!(gpu.set_size(Scanout(0), smallest)?.size(), Size::new(640, 480));
    /// # Ok::<(), virtq::Error>(())
    /// ```
    #[doc(alias = "get_edid")]
    pub fn edid(&mut self, scanout: Scanout, wait: impl Wait) -> Result<Edid<'_>, Error> {
        self.discard_edid();
        wait::block_on(self, wait, |gpu| gpu.poll_edid(scanout))?;
        log_errors!(GPU, self.parse_edid())
    }

    /// As [`edid`](Self::edid), but `None` until the host has responded.
    pub fn try_edid(&mut self, scanout: Scanout) -> Result<Option<Edid<'_>>, Error> {
        self.poll_edid(scanout)?.map(|()| self.parse_edid()).transpose()
    }

    /// As [`edid`](Self::edid), on any executor.
    pub async fn edid_async(&mut self, scanout: Scanout) -> Result<Edid<'_>, Error> {
        self.discard_edid();
        wait::await_on(self, |gpu| gpu.poll_edid(scanout)).await?;
        log_errors!(GPU, self.parse_edid())
    }

    /// The response to an abandoned call may predate a change of monitor.
    fn discard_edid(&mut self) {
        self.edid_query.iter_mut().for_each(|query| query.scanout = None);
    }

    /// `Some` once `edid_query` has the response for `scanout`.
    fn poll_edid(&mut self, scanout: Scanout) -> Result<Option<()>, Error> {
        self.screen(scanout)?;
        if !self.device().features().contains(EDID) {
            return Err(Error::missing_features(DeviceType::GPU, EDID));
        }
        self.collect(Caller::Other)?;
        if self.edid_query.is_none() {
            let query =
                EdidQuery { response: RespEdid::default(), scanout: None, is_pending: false };
            self.edid_query = Some(PlatformBox::new(self.device().platform(), query)?);
        }
        let Some(query) = self.edid_query.as_mut().filter(|query| !query.is_pending) else {
            return Ok(None);
        };
        if query.scanout.take() == Some(scanout) {
            return Ok(Some(()));
        } else if self.control.is_idle() {
            let hdr = Header::new(Header::GET_EDID);
            let request =
                GetEdid { hdr, scanout: Le32::new(scanout.0.into()), ..GetEdid::default() };
            self.control.reserve(size_of::<GetEdid>() + size_of::<RespEdid>())?;
            self.control.send(request.as_bytes(), size_of::<RespEdid>())?;
            (query.scanout, query.is_pending) = (Some(scanout), true);
        }
        Ok(None)
    }

    fn parse_edid(&self) -> Result<Edid<'_>, Error> {
        let response = &self.edid_query.as_ref().ok_or(Error::NoReply)?.response;
        validate_response(response.as_bytes(), Header::OK_EDID, None)?;
        let len = response.size.get();
        Ok(Edid::parse(response.edid.get(..len as usize).ok_or(GpuError::EdidLength(len))?)?)
    }
}
