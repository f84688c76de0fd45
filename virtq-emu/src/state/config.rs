//! The configuration space as the driver sees it, and its generation (§2.5).

use virtq::wire::Status;

use super::negotiation::Negotiation;
use crate::devices::ConfigRules;
use crate::faults::FaultInjector;
use crate::rules::{self, Log, Violation};

#[derive(Debug)]
pub(crate) struct ConfigState {
    /// The contents as of the driver's last notification or write.
    pub(crate) bytes: Vec<u8>,
    pub(crate) generation: u32,
    rules: ConfigRules,
}

impl ConfigState {
    pub(super) fn new(rules: ConfigRules) -> Self {
        Self { bytes: Vec::new(), generation: 0, rules }
    }

    pub(super) fn increment_generation(&mut self) {
        self.generation = self.generation.wrapping_add(1);
    }

    /// Reads `len` bytes, at most four, as a little-endian value. `None` if they are out of range.
    pub(super) fn read(
        &mut self,
        offset: usize,
        len: usize,
        negotiation: &Negotiation,
        injector: &mut FaultInjector,
        log: &mut Log,
    ) -> Option<u32> {
        let bytes = self.bytes.get(offset..)?.get(..len)?;
        let value = bytes.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte));
        self.check_access(offset, len, negotiation, log);
        // A driver may skip the generation check for a field of up to 32 bits, or for the low half of
        // a longer one. Only a read of a high half must be matched with another read.
        let may_tear = !negotiation.is_legacy()
            && matches!(self.rules.find_field(offset), Some((_, 8)))
            && offset % 8 == 4;
        let (value, has_changed) = injector.read_config(value, may_tear);
        if has_changed {
            self.increment_generation();
        }
        Some(value & u32::MAX >> (32 - 8 * len))
    }

    /// Records the rules that a write of `len` bytes breaks. `None` if they are out of range.
    pub(super) fn check_write(
        &self,
        offset: usize,
        len: usize,
        negotiation: &Negotiation,
        log: &mut Log,
    ) -> Option<()> {
        self.bytes.get(offset..)?.get(..len)?;
        self.check_access(offset, len, negotiation, log);
        let is_early =
            !negotiation.is_legacy() && !negotiation.status.contains(Status::FEATURES_OK);
        if is_early && !self.rules.allows_early_writes {
            let message =
                format!("the configuration is written at offset {offset} before FEATURES_OK");
            log.record(Violation::new(rules::INIT_CONFIG_EARLY, message));
        }
        self.rules.check_writable(offset, len, negotiation.is_legacy(), log);
        Some(())
    }

    fn check_access(&self, offset: usize, len: usize, negotiation: &Negotiation, log: &mut Log) {
        self.rules.check_presence(offset, len, negotiation.offered, log);
        if !negotiation.is_legacy() {
            self.rules.check_width(offset, len, log);
        }
    }
}
