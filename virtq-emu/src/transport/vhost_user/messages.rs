//! Handlers for the front end's messages.

use std::fs::File;
use std::io;
use std::sync::Arc;

use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    Error, GpuBackend, Result, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures as Protocol,
};
use virtq::wire::{ByteOrder, Features};

use super::memory::{MAX_REGIONS, MemoryTable};
use super::notifier::Notifier;
use super::session::{PROTOCOL_FEATURES, Session};
use super::vring::Kick;
use crate::faults::Fault;

/// Runs `action`, whose error is the reason for refusing the message.
fn to_handler_result<T>(action: impl FnOnce() -> io::Result<T>) -> Result<T> {
    action().map_err(Error::ReqHandlerError)
}

fn reject_unsupported<T>() -> Result<T> {
    to_handler_result(|| Err(io::Error::other("the back end does not offer it")))
}

impl VhostUserBackendReqHandlerMut for Session {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    /// Front ends disagree on what it means, and the protocol recommends ignoring it.
    fn reset_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_device(&mut self) -> Result<()> {
        Session::reset_device(self);
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok((self.state.negotiation.offered | PROTOCOL_FEATURES).bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        to_handler_result(|| Session::set_features(self, Features::from_bits_retain(features)))
    }

    fn get_protocol_features(&mut self) -> Result<Protocol> {
        // User-mode Linux allocates a device's interrupt only with `BACKEND_REQ`.
        let mut offered = Protocol::MQ
            | Protocol::BACKEND_REQ
            | Protocol::RESET_DEVICE
            | Protocol::CONFIGURE_MEM_SLOTS;
        offered.set(Protocol::CONFIG, !self.state.config.bytes.is_empty());
        Ok(offered)
    }

    fn set_protocol_features(&mut self, features: u64) -> Result<()> {
        self.protocol = Protocol::from_bits_retain(features);
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(self.rings.len() as u64)
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MAX_REGIONS as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<u64>>> {
        to_handler_result(|| {
            let mut table = MemoryTable::default();
            regions.iter().zip(files).try_for_each(|(region, file)| table.add(region, file))?;
            self.set_table(table).map(|()| None)
        })
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _postcopy: Option<bool>,
    ) -> Result<Option<u64>> {
        let mut table = self.table.clone();
        to_handler_result(|| {
            table.add(region, file).and_then(|()| self.set_table(table)).map(|()| None)
        })
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        let mut table = self.table.clone();
        to_handler_result(|| table.remove(region).and_then(|()| self.set_table(table)))
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        to_handler_result(|| self.update_ring(index, |ring| ring.size = size))
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _flags: VhostUserVringAddrFlags,
        descriptors: u64,
        device: u64,
        driver: u64,
        _log: u64,
    ) -> Result<()> {
        to_handler_result(|| {
            self.update_ring(index, |ring| ring.areas = Some([descriptors, driver, device]))
        })
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        to_handler_result(|| self.set_base(index, base))
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let base = to_handler_result(|| self.stop_ring(index))?;
        // After the reply, a stopped ring may send nothing.
        self.send_notifications();
        Ok(VhostUserVringState::new(index, base.bits()))
    }

    fn set_vring_enable(&mut self, index: u32, enabled: bool) -> Result<()> {
        to_handler_result(|| self.set_enabled(index, enabled))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        to_handler_result(|| {
            let notifier = file.map(Notifier::adopt).transpose()?;
            let kick = notifier.map_or(Kick::Polled, |notifier| Kick::Notifier(Arc::new(notifier)));
            self.update_ring(index.into(), |ring| ring.kick = Some(kick))
        })
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        to_handler_result(|| {
            self.resolve_ring(index)?.call = file.map(Notifier::adopt).transpose()?;
            Ok(())
        })
    }

    fn set_vring_err(&mut self, index: u8, file: Option<File>) -> Result<()> {
        to_handler_result(|| {
            self.resolve_ring(index)?.error = file.map(Notifier::adopt).transpose()?;
            Ok(())
        })
    }

    /// A front end asks for all the fields that it knows, and later ones than the device's are 0.
    fn get_config(&mut self, offset: u32, len: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let mut bytes = self.state.config.bytes.get(offset as usize..).unwrap_or_default().to_vec();
        bytes.resize(len as usize, 0);
        if self.state.injector.try_inject(Fault::GarbageConfig) {
            bytes.fill(0xff);
            self.startup.has_sent_garbage_config = true;
        }
        // The front end may read more than the driver did, so a violation here is not the driver's.
        let _ = self.state.device.check_config_read(offset as usize, len as usize);
        Ok(bytes)
    }

    /// The guest chooses the offset, so one past the end is ignored as a register's would be.
    fn set_config(&mut self, offset: u32, bytes: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        let (state, offset) = (&mut self.state, offset as usize);
        if offset + bytes.len() <= state.config.bytes.len() {
            state.device.write_config(offset, bytes, ByteOrder::Little);
            state.config.bytes = state.device.config(ByteOrder::Little);
        }
        Ok(())
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        reject_unsupported()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        reject_unsupported()
    }

    fn get_inflight_fd(&mut self, _: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        reject_unsupported()
    }

    fn set_inflight_fd(&mut self, _: &VhostUserInflight, _: File) -> Result<()> {
        reject_unsupported()
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        reject_unsupported()
    }

    fn check_device_state(&mut self) -> Result<()> {
        reject_unsupported()
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        reject_unsupported()
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        reject_unsupported()
    }
}
