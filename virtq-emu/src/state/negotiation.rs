//! The device status and the feature bits, with the checks on their order (§2.1 to §2.4, §3.1).

use virtq::wire::{ByteOrder, DeviceType, Features, Status};

use super::Interface;
use super::register::replace_word;
use crate::rules::handshake::{check_features, format_status};
use crate::rules::{self, Log, Violation};

/// A reset that has taken effect, and that the driver does not yet read as complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PendingReset {
    /// How many more reads report it as incomplete.
    pub(super) remaining_reads: u32,
}

impl PendingReset {
    pub(super) const ENDLESS: Self = Self { remaining_reads: u32::MAX };

    /// Counts a read, and returns whether the reset is still incomplete.
    pub(super) fn count_read(reset: &mut Option<Self>) -> bool {
        *reset = reset.and_then(|reset| match reset {
            Self::ENDLESS => Some(reset),
            _ => Some(Self { remaining_reads: reset.remaining_reads.checked_sub(1)? }),
        });
        reset.is_some()
    }
}

#[derive(Debug)]
pub(crate) struct Negotiation {
    pub(super) interface: Interface,
    device_type: DeviceType,
    pub(crate) offered: Features,
    pub(crate) accepted: Features,
    pub(crate) status: Status,
    /// The driver has set FEATURES_OK, and has not read the status since.
    is_features_ok_unread: bool,
    pub(super) pending_reset: Option<PendingReset>,
    status_before_reset: Status,
}

impl Negotiation {
    pub(super) fn new(interface: Interface, device_type: DeviceType, offered: Features) -> Self {
        Self {
            interface,
            device_type,
            offered,
            accepted: Features::empty(),
            status: Status::empty(),
            is_features_ok_unread: false,
            pending_reset: None,
            status_before_reset: Status::empty(),
        }
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.interface.is_legacy()
    }

    pub(super) fn byte_order(&self) -> ByteOrder {
        if self.is_legacy() { ByteOrder::Guest } else { ByteOrder::Little }
    }

    pub(super) fn is_driver_ok(&self) -> bool {
        self.status.contains(Status::DRIVER_OK)
    }

    pub(crate) fn needs_reset(&self) -> bool {
        self.status.contains(Status::NEEDS_RESET)
    }

    /// Whether queues may be served. Legacy drivers may use a device before DRIVER_OK.
    pub(super) fn is_running(&self) -> bool {
        (self.is_legacy() || self.is_driver_ok()) && !self.needs_reset()
    }

    /// The value of the status register.
    pub(super) fn visible_status(&self) -> Status {
        if self.pending_reset.is_some() { self.status_before_reset } else { self.status }
    }

    /// Whether [`record_status_read`](Self::record_status_read) has any effect.
    pub(super) fn awaits_status_read(&self) -> bool {
        self.is_features_ok_unread || self.pending_reset.is_some()
    }

    pub(super) fn record_status_read(&mut self) {
        self.is_features_ok_unread = false;
        PendingReset::count_read(&mut self.pending_reset);
    }

    /// `get_delay` returns how many reads of the status report the reset as incomplete.
    pub(super) fn reset(&mut self, get_delay: impl FnOnce() -> u32) {
        if !self.status.is_empty() {
            let remaining_reads = get_delay();
            self.pending_reset = (remaining_reads != 0).then_some(PendingReset { remaining_reads });
            self.status_before_reset = self.status;
        }
        self.is_features_ok_unread = false;
        (self.status, self.accepted) = (Status::empty(), Features::empty());
    }

    /// Handles a write of a `status` other than 0. `rejects_features` is asked when the driver sets
    /// FEATURES_OK with valid features. An error is fatal to the device.
    pub(super) fn write_status(
        &mut self,
        mut status: Status,
        log: &mut Log,
        rejects_features: impl FnOnce() -> bool,
    ) -> Result<(), Violation> {
        if self.pending_reset == Some(PendingReset::ENDLESS) {
            return Ok(());
        }
        // Modern PCI has a rule of its own for this.
        if self.pending_reset.take().is_some() && self.interface != Interface::Pci {
            log.record(
                Violation::new(
                    rules::RESET_DONE,
                    "the status is written before a reset has finished",
                )
                .with_hint("after writing 0, read the status until it is 0"),
            );
        }
        let old = self.status - Status::NEEDS_RESET;
        let added = status - old - Status::NEEDS_RESET;
        self.check_transition(old, status).unwrap_or_else(|violation| log.record(violation));
        if added.contains(Status::FEATURES_OK) {
            if !self.check_features(log) || rejects_features() {
                status -= Status::FEATURES_OK;
            }
            self.is_features_ok_unread = !self.is_legacy();
        }
        self.status |= status - Status::NEEDS_RESET;
        if added.contains(Status::DRIVER_OK) {
            self.require_features_ok("DRIVER_OK is set")?;
            if std::mem::take(&mut self.is_features_ok_unread) {
                let message = "the status is not read back between FEATURES_OK and DRIVER_OK";
                log.record(
                    Violation::new(rules::INIT_FEATURES_OK, message)
                        .with_hint("a device refuses features by leaving FEATURES_OK clear"),
                );
            }
        }
        Ok(())
    }

    /// Handles a write of word `index` of the driver's feature bits.
    pub(crate) fn write_features(&mut self, index: u32, word: u32, log: &mut Log) {
        if self.status.contains(Status::FEATURES_OK) {
            return log.record(
                Violation::new(rules::INIT_FEATURES_OK, "features are written after FEATURES_OK")
                    .with_hint("the device ignores them; write them first"),
            );
        }
        if !self.status.contains(Status::DRIVER) {
            log.record(
                Violation::new(rules::INIT_ORDER, "features are written before DRIVER is set")
                    .with_hint("set ACKNOWLEDGE (1) and DRIVER (2) first"),
            );
        }
        if index < 2 {
            let bits = replace_word(self.accepted.bits(), index, word);
            self.accepted = Features::from_bits_retain(bits);
            if self.is_legacy() {
                // A legacy device cannot refuse, so it ignores what it did not offer.
                self.check_features(log);
                self.accepted &= self.offered;
            }
        }
    }

    /// Checks that negotiation is complete. `action` describes the step that depends on it.
    pub(super) fn require_features_ok(&self, action: &str) -> Result<(), Violation> {
        if self.is_legacy() || self.status.contains(Status::FEATURES_OK) {
            return Ok(());
        }
        let hint = "a modern device needs FEATURES_OK (8) set after the features, and read back as still set";
        Err(Violation::new(rules::INIT_ORDER, format!("{action} while FEATURES_OK is clear"))
            .with_hint(hint))
    }

    fn check_transition(&self, old: Status, new: Status) -> Result<(), Violation> {
        let added = new - old - Status::NEEDS_RESET - Status::FAILED;
        let combined = old | new;
        let (rule, hint) = if !new.contains(old) {
            (rules::STATUS_NO_CLEAR, "add each bit to those already set")
        } else if added.is_empty() {
            return Ok(());
        } else if old.contains(Status::FAILED) {
            (rules::STATUS_NO_CLEAR, "after FAILED, write 0 and start again")
        } else if !combined.contains(Status::ACKNOWLEDGE)
            || !(combined.contains(Status::DRIVER) || added == Status::ACKNOWLEDGE)
        {
            (rules::INIT_ORDER, "set ACKNOWLEDGE (1) and then DRIVER (2) before any other bit")
        } else if added.contains(Status::FEATURES_OK) && self.is_legacy() {
            (rules::LEGACY_INIT, "a legacy device has no FEATURES_OK; skip that step")
        } else {
            return Ok(());
        };
        let (old, new) = (format_status(old), format_status(new));
        Err(Violation::new(rule, format!("the status went from {old} to {new}")).with_hint(hint))
    }

    /// Records the violations in the accepted features. Returns `false` if the device must refuse them.
    fn check_features(&self, log: &mut Log) -> bool {
        let Self { device_type, offered, accepted, .. } = *self;
        let violations = check_features(device_type, offered, accepted, self.is_legacy());
        // Real devices tolerate a missing dependency.
        let is_usable =
            violations.iter().all(|violation| violation.rule() == rules::FEAT_DEPENDENCY);
        violations.into_iter().for_each(|violation| log.record(violation));
        is_usable && (self.is_legacy() || accepted.contains(Features::VERSION_1))
    }
}
