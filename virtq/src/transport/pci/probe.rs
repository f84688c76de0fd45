//! Creating a transport from a function.

use super::bars::{Mapper, Subregion};
use super::function::FunctionMut;
use super::transport::Modern;
use super::{Function, MapBars, Message, Pci, msix};
use crate::transport::Registers;
use crate::transport::control::ControlLock;
use crate::wire::Width;
use crate::wire::pci::{self, CapabilityType, Command, capability, common, legacy};
use crate::{Error, PciError};

/// The limit on the part of a legacy BAR 0 that is mapped. No device's configuration is this long.
const MAX_LEGACY_LEN: u64 = 4096;

impl<R: Registers> Pci<R> {
    /// Maps a function's registers and enables its DMA. It interrupts on its
    /// [INTx pin](Function::interrupt_pin). A function that is not a virtio device returns `None`,
    /// and is not modified.
    ///
    /// The functions of Firecracker and Cloud Hypervisor have no pin. With [`Halt`](crate::Halt) or
    /// `async` they need [`probe_msix`](Self::probe_msix), and otherwise the wait returns
    /// [`PciError::NoInterruptPin`].
    ///
    /// # Safety
    ///
    /// No other driver uses the function. Its BARs keep their addresses, overlap nothing, and are
    /// accessible as `mapping` describes. It translates addresses as the platforms that it is used
    /// with describe.
    pub unsafe fn probe(
        function: Function<'_>,
        mapping: impl MapBars<Registers = R>,
    ) -> Result<Option<Self>, Error> {
        // SAFETY: the caller's promise, and there are no messages.
        unsafe { Self::probe_msix(function, mapping, &[]) }
    }

    /// As [`probe`](Self::probe), but the function interrupts by MSI-X unless `messages` is empty.
    /// It accepts up to [`Function::msix_vectors`] messages.
    ///
    /// | message | event | its handler calls |
    /// |---|---|---|
    /// | The first | Configuration change | [`Interrupts::handle_config`](crate::Interrupts::handle_config) |
    /// | `1 + n` | Completions in queue `n` | [`Interrupts::handle_queue`](crate::Interrupts::handle_queue) |
    /// | The last, if there are too few | Every remaining queue as well | [`Interrupts::handle`](crate::Interrupts::handle) |
    ///
    /// ```no_run
    /// use virtq::Pci;
    /// use virtq::pci::{Function, Mapping, Message};
    /// # fn attach(function: Function<'_>) -> Result<(), virtq::Error> {
    ///
    /// let messages = [Message::x86(0, 0x40), Message::x86(0, 0x41)];
    /// // SAFETY: no other driver uses the function, and both vectors have handlers.
    /// let transport = unsafe { Pci::probe_msix(function, Mapping::IDENTITY, &messages) }?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    ///
    /// As for [`probe`](Self::probe). Each message addresses an interrupt controller, and the kernel
    /// has a handler for its interrupt.
    // If inlined, its locals would stay on the stack under the driver's constructor.
    #[inline(never)]
    pub unsafe fn probe_msix(
        function: Function<'_>,
        mapping: impl MapBars<Registers = R>,
        messages: &[Message],
    ) -> Result<Option<Self>, Error> {
        let Some(device_type) = function.device_type() else { return Ok(None) };
        let vector_count = msix::check_count(function, messages)?;
        // SAFETY: the caller owns the function, and is responsible for the mapping and the messages.
        let function = unsafe { FunctionMut::new(function) };
        // SAFETY: as above.
        let mut mapper = unsafe { Mapper::new(function, mapping) };
        let command = function.command();
        let restore_command = |_: &PciError| function.set_command(command);

        let (common, modern) =
            map_interface(&mut mapper, vector_count).inspect_err(restore_command)?;
        msix::program_table(&mut mapper, messages).inspect_err(restore_command)?;
        let mut command = function.command() | Command::BUS_MASTER;
        command.set(Command::INTX_DISABLE, vector_count != 0);
        function.set_command(command);

        let queue_count = match modern {
            // SAFETY: this function owns the registers.
            Some(_) => unsafe { common.read_exclusive(common::NUM_QUEUES, Width::Half) as u16 },
            // No legacy register reports it, but every device has queue 0.
            None => 1,
        };
        Ok(Some(Self {
            common,
            modern,
            control: ControlLock::new(queue_count),
            device_type,
            vector_count,
            has_interrupt_pin: function.interrupt_pin().is_some(),
            has_notification_data: false.into(),
        }))
    }
}

/// Maps the modern interface, or the legacy one of a transitional device that lacks it.
#[inline(always)]
fn map_interface<R: Registers>(
    mapper: &mut Mapper<'_, impl MapBars<Registers = R>>,
    vector_count: u16,
) -> Result<(Subregion<R>, Option<Modern<R>>), PciError> {
    let common = match map_capability(mapper, CapabilityType::Common) {
        Err(PciError::MissingCapability(_)) if mapper.function.device_id() < pci::MODERN_ID => {
            let min_len = legacy::config_offset(vector_count != 0) as u32;
            let len = mapper.get_bar(0)?.size().min(MAX_LEGACY_LEN) as u32;
            return Ok((mapper.map(0, 0, len.max(min_len))?, None));
        }
        result => result?.0,
    };
    let (notify, start) = map_capability(mapper, CapabilityType::Notify)?;
    let notify_off_multiplier = mapper.function.read_u32(start + capability::NOTIFY_OFF_MULTIPLIER);
    let (isr, _) = map_capability(mapper, CapabilityType::Isr)?;
    let config = match map_capability(mapper, CapabilityType::Device) {
        Err(PciError::MissingCapability(_)) => None,
        result => Some(result?.0),
    };
    Ok((common, Some(Modern { notify, notify_off_multiplier, isr, config })))
}

/// Maps the first usable structure of `cfg_type`, and returns it with the offset of its capability.
/// If none is usable, the error is that of the first.
fn map_capability<M: MapBars>(
    mapper: &mut Mapper<'_, M>,
    cfg_type: CapabilityType,
) -> Result<(Subregion<M::Registers>, u8), PciError> {
    // A structure may have more fields than the driver knows, and those stay unmapped.
    let (cap_len, align, min_len, max_len) = match cfg_type {
        CapabilityType::Common => {
            (capability::SIZE, 4, common::MIN_SIZE as u32, common::SIZE as u32)
        }
        CapabilityType::Notify => (capability::SIZE + 4, 2, 2, u32::MAX),
        CapabilityType::Isr => (capability::SIZE, 1, 1, 1),
        CapabilityType::Device => (capability::SIZE, 4, 1, u32::MAX),
    };
    let function = mapper.function;
    let mut first_error = None;
    for start in function.find_capabilities(capability::VENDOR)? {
        if function.read_u8(start + capability::CFG_TYPE) != cfg_type as u8 {
            continue;
        }
        let is_complete = function.read_u8(start + capability::LEN) >= cap_len
            && start.checked_add(cap_len - 1).is_some();
        let mut error = PciError::BadCapability(cfg_type);
        if is_complete {
            let bar = function.read_u8(start + capability::BAR);
            let offset = function.read_u32(start + capability::OFFSET);
            let len = function.read_u32(start + capability::LENGTH);
            // Higher BAR indices are reserved, and an empty configuration is the same as none.
            if bar > 5 || (cfg_type == CapabilityType::Device && len == 0) {
                continue;
            }
            if len >= min_len && offset & (align - 1) == 0 {
                match mapper.map(bar, offset, len.min(max_len)) {
                    Ok(region) => return Ok((region, start)),
                    Err(map_error) => error = map_error,
                }
            }
        }
        first_error.get_or_insert(error);
    }
    Err(first_error.unwrap_or(PciError::MissingCapability(cfg_type)))
}
