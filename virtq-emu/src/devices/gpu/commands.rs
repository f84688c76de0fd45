//! Decodes a command, and writes its response.

use virtq::wire::gpu::{
    CONTROLQ, CURSORQ, EDID, GetEdid, Header, MemEntry, ResourceAttachBacking, RespDisplayInfo,
    RespEdid, Scanout, SetScanout, UpdateCursor,
};
use virtq::wire::{Features, Le32, QueueIndex, Wire};
use zerocopy::IntoBytes;

use super::error::CommandError;
use super::{GpuDevice, edid};
use crate::memory::GuestMemory;
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

/// QEMU's limit.
const MAX_BACKING_ENTRIES: u32 = 16384;

/// Reads a `T` whose first bytes are `prefix`. Unlike `read_value`, it is little-endian on any
/// interface.
fn read_struct<T: Wire + 'static>(prefix: &[u8], chain: &mut Chain<'_>) -> Result<T, CommandError> {
    let mut value = T::new_zeroed();
    let (first, rest) = value.as_mut_bytes().split_at_mut(prefix.len());
    first.copy_from_slice(prefix);
    let len = prefix.len() + chain.reader.read(rest);
    if len < size_of::<T>() {
        let violation = Violation::deferred(rules::GPU_REQUEST, len, |len| {
            let hint = "send the whole struct, with its padding, in readable descriptors";
            (
                format!("a {} has {len} of its {} bytes", T::LAYOUT, size_of::<T>()),
                Some(hint.into()),
            )
        });
        return Err(violation.into());
    }
    Ok(value)
}

impl GpuDevice {
    pub(super) fn handle_command(
        &mut self,
        queue: QueueIndex,
        chain: &mut Chain<'_>,
        memory: &GuestMemory,
        features: Features,
    ) -> Outcome {
        let (mut response, mut edid_scanout) = (Header::default(), Scanout(0));
        let result = read_struct(&[], chain).and_then(|header: Header| {
            if header.is_fenced() {
                response = Header { flags: Le32::new(Header::FENCE), ..header };
            }
            self.validate_command(queue, header.type_.get(), chain)?;
            if header.type_.get() == Header::GET_EDID && features.contains(EDID) {
                let GetEdid { scanout, .. } = read_struct(header.as_bytes(), chain)?;
                edid_scanout = Scanout(scanout.get() as u8);
                return self.check_scanout(scanout).map(|()| Header::OK_EDID);
            }
            self.execute_command(header, chain, memory)
        });
        let response_type = result.unwrap_or_else(|CommandError { code, violation }| {
            violation.into_iter().for_each(|violation| chain.note(violation));
            code
        });
        response.type_ = Le32::new(response_type);
        if response_type == Header::OK_DISPLAY_INFO {
            chain.writer.write(self.build_display_info(response).as_bytes());
        } else if response_type == Header::OK_EDID {
            chain.writer.write(self.build_edid(response, edid_scanout).as_bytes());
        } else {
            chain.writer.write(response.as_bytes());
        }
        Outcome::Done
    }

    fn build_display_info(&self, hdr: Header) -> RespDisplayInfo {
        let mut info = RespDisplayInfo { hdr, ..RespDisplayInfo::default() };
        for (mode, area) in info.pmodes.iter_mut().zip(&self.monitors) {
            (mode.enabled, mode.r) =
                (Le32::new(area.is_some().into()), area.unwrap_or_default().into());
        }
        info
    }

    fn build_edid(&self, hdr: Header, scanout: Scanout) -> RespEdid {
        let mut response = RespEdid { hdr, ..RespEdid::default() };
        let generated =
            edid::generate(self.monitors[usize::from(scanout.0)].map(|area| area.size()));
        let bytes = self.edids.get(&scanout).map_or(generated.as_flattened(), Vec::as_slice);
        response.edid.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        RespEdid { size: Le32::new(bytes.len() as u32), ..response }
    }

    /// Checks a command's queue and its writable length, and fails it if a failure was injected.
    fn validate_command(
        &mut self,
        queue: QueueIndex,
        command_type: u32,
        chain: &mut Chain<'_>,
    ) -> Result<(), CommandError> {
        let writable = chain.writer.remaining();
        let (expected_queue, needed) = match command_type {
            // Drivers supply no response buffer here, and QEMU writes nothing.
            Header::UPDATE_CURSOR | Header::MOVE_CURSOR => (CURSORQ, 0),
            Header::GET_DISPLAY_INFO => (CONTROLQ, size_of::<RespDisplayInfo>()),
            Header::GET_EDID => (CONTROLQ, size_of::<RespEdid>()),
            _ => (CONTROLQ, size_of::<Header>()),
        };
        if queue != expected_queue {
            return Err(violation!(
                rules::GPU_REQUEST,
                "command {command_type:#x} is in the wrong queue",
                "the two cursor commands go to queue 1, and all others to queue 0",
                command_type
            )
            .into());
        }
        if writable < needed as u64 {
            let report = |hint: &'static str| {
                violation!(
                    rules::GPU_REQUEST,
                    "command {command_type:#x} has {writable} writable bytes, and its reply needs {needed}",
                    "{hint}",
                    command_type,
                    writable,
                    needed,
                    hint
                )
            };
            if writable < size_of::<Header>() as u64 {
                return Err(report("end the chain with a descriptor that has WRITE").into());
            }
            // QEMU logs a guest error and truncates the reply, which `virtio-drivers` relies on.
            chain.note(report("the reply has a fixed length: 16 scanouts, or 1024 bytes of EDID"));
        }
        match &mut self.failure {
            Some((code, 0)) if queue == CONTROLQ => {
                let error = CommandError { code: *code, violation: None };
                self.failure = None;
                return Err(error);
            }
            Some((_, remaining)) if queue == CONTROLQ => *remaining -= 1,
            _ => {}
        }
        Ok(())
    }

    /// Returns the type of the response.
    fn execute_command(
        &mut self,
        header: Header,
        chain: &mut Chain<'_>,
        memory: &GuestMemory,
    ) -> Result<u32, CommandError> {
        let prefix = header.as_bytes();
        match header.type_.get() {
            Header::GET_DISPLAY_INFO => return Ok(Header::OK_DISPLAY_INFO),
            Header::RESOURCE_CREATE_2D => {
                self.compositor.create_resource(read_struct(prefix, chain)?)
            }
            Header::RESOURCE_UNREF => self.compositor.destroy_resource(read_struct(prefix, chain)?),
            Header::RESOURCE_ATTACH_BACKING => {
                let ResourceAttachBacking { resource_id: resource, nr_entries: extents, .. } =
                    read_struct(prefix, chain)?;
                if extents.get() > MAX_BACKING_ENTRIES {
                    return Err(violation!(rules::GPU_BACKING, "a backing has {extents:?} extents", "QEMU takes at most 16384, and so does this device; join pages that touch", extents).into());
                }
                let extents: Result<Vec<MemEntry>, _> =
                    (0..extents.get()).map(|_| read_struct(&[], chain)).collect();
                self.compositor.attach_backing(resource, &extents?, memory)
            }
            Header::RESOURCE_DETACH_BACKING => {
                self.compositor.detach_backing(read_struct(prefix, chain)?)
            }
            Header::TRANSFER_TO_HOST_2D => {
                self.compositor.transfer(read_struct(prefix, chain)?, memory)
            }
            Header::SET_SCANOUT => {
                let command: SetScanout = read_struct(prefix, chain)?;
                self.check_scanout(command.scanout_id)?;
                self.compositor.set_scanout(command)
            }
            Header::RESOURCE_FLUSH => self.compositor.flush(read_struct(prefix, chain)?),
            Header::UPDATE_CURSOR | Header::MOVE_CURSOR => {
                let command: UpdateCursor = read_struct(prefix, chain)?;
                self.check_scanout(command.scanout_id)?;
                self.compositor.update_cursor(command, |violation| chain.note(violation))
            }
            command_type => Err(violation!(rules::GPU_REQUEST, "command {command_type:#x} is not one of 2D mode", "each field is little-endian, GET_EDID needs the EDID feature, and blobs and 3D are not offered", command_type).into()),
        }?;
        Ok(Header::OK_NODATA)
    }

    fn check_scanout(&self, scanout: Le32) -> Result<(), CommandError> {
        let count = self.monitors.len() as u32;
        if scanout.get() >= count {
            let violation = violation!(
                rules::GPU_SCANOUT,
                "a command names scanout {scanout:?}, and the device has {count}",
                "scanouts count from 0",
                scanout,
                count
            );
            return Err(CommandError::new(Header::ERR_INVALID_SCANOUT_ID, violation));
        }
        Ok(())
    }
}
