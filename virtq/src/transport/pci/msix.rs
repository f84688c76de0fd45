//! The MSI-X capability and table.

use super::bars::Mapper;
use super::{Function, MapBars, Message};
use crate::PciError;
use crate::transport::Registers;
use crate::wire::Width::Word;
use crate::wire::pci::{capability, msix};

impl Message {
    /// The message that raises `vector` on the x86 CPU whose local APIC has `apic_id`.
    pub const fn x86(apic_id: u8, vector: u8) -> Self {
        Self { address: 0xfee0_0000 | (apic_id as u64) << 12, data: vector as u32 }
    }
}

impl Function<'_> {
    /// The number of MSI-X vectors: 0 without an MSI-X capability.
    pub fn msix_vectors(self) -> u16 {
        self.count_vectors().unwrap_or(0)
    }

    fn count_vectors(self) -> Result<u16, PciError> {
        let Some(start) = self.find_msix()? else { return Ok(0) };
        Ok((self.read_u16(start + msix::CONTROL) & msix::TABLE_SIZE) + 1)
    }

    fn find_msix(self) -> Result<Option<u8>, PciError> {
        let is_complete = |start: &u8| start.checked_add(msix::SIZE - 1).is_some();
        Ok(self.find_capabilities(capability::MSIX)?.find(is_complete))
    }
}

/// Returns the number of `messages`, if `function` has a vector for each.
pub(super) fn check_count(function: Function<'_>, messages: &[Message]) -> Result<u16, PciError> {
    let available = function.count_vectors()?;
    let count = u16::try_from(messages.len()).ok().filter(|&count| count <= available);
    count.ok_or(PciError::TooFewVectors(available))
}

/// Writes `messages` to the table, and masks the remaining entries. With no messages it disables
/// MSI-X, since firmware may have left it enabled.
#[inline(never)]
pub(super) fn program_table(
    mapper: &mut Mapper<'_, impl MapBars>,
    messages: &[Message],
) -> Result<(), PciError> {
    let function = mapper.function;
    let Some(start) = function.find_msix()? else { return Ok(()) };
    let control = function.read_u16(start + msix::CONTROL) & !(msix::ENABLE | msix::FUNCTION_MASK);
    // The low half of the dword is read-only.
    let set_control = |bits: u16| function.write_u32(start, u32::from(control | bits) << 16);
    if messages.is_empty() {
        set_control(0);
        return Ok(());
    }
    let entry_count = usize::from(control & msix::TABLE_SIZE) + 1;
    let offset_and_bar = function.read_u32(start + msix::TABLE);
    let len = (entry_count * msix::ENTRY_SIZE) as u32;
    let table = mapper.map(offset_and_bar as u8 & 7, offset_and_bar & !7, len)?;
    // Some devices decode their table only while MSI-X is enabled.
    set_control(msix::ENABLE | msix::FUNCTION_MASK);
    for index in 0..entry_count {
        let entry = index * msix::ENTRY_SIZE;
        // SAFETY: this function owns the table.
        let write = |field, value| unsafe { table.write_exclusive(entry + field, Word, value) };
        // SAFETY: as above.
        let mut vector_control =
            unsafe { table.read_exclusive(entry + msix::VECTOR_CONTROL, Word) };
        vector_control |= msix::MASKED;
        if let Some(message) = messages.get(index) {
            write(msix::ADDRESS_LOW, message.address as u32);
            write(msix::ADDRESS_HIGH, (message.address >> 32) as u32);
            write(msix::DATA, message.data);
            vector_control &= !msix::MASKED;
        }
        write(msix::VECTOR_CONTROL, vector_control);
    }
    set_control(msix::ENABLE);
    Ok(())
}
