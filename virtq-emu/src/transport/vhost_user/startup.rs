//! What a back end can infer about the driver's handshake, which it never sees.
//!
//! QEMU sends the features and the memory table when the driver sets DRIVER_OK. It then sends the size
//! of each enabled queue, and its addresses if it can map them.

use virtq::wire::{DeviceType, Features, QueueAreas, RingFormat, net};

use super::event::Event;
use super::memory::MemoryTable;
use super::vring::Vring;
use crate::rules::handshake::{check_features, has_legacy_layout};
use crate::rules::violations::AREA_NAMES;
use crate::rules::{self, Violation};

/// The likely reason that a front end connected, and never started the device.
const NO_DRIVER_OK: &str = "the driver never set DRIVER_OK (4), which ends the handshake, \
    or the guest never found the device; `inspect --qmp` shows the device status";

/// How far one front end has started the device.
#[derive(Default)]
pub(super) struct StartupTracker {
    /// The front end keeps the configuration that it has read, so this fault outlasts a reset.
    pub(super) has_sent_garbage_config: bool,
    /// The front end has sent the features, and has started no ring since.
    pub(super) awaits_ring: bool,
    /// A ring was started on this connection, or the lack of one was explained.
    is_settled: bool,
}

impl StartupTracker {
    /// Records that a ring was started, or that a report explains the lack of one.
    pub(super) fn settle(&mut self) {
        (self.awaits_ring, self.is_settled) = (false, true);
    }

    /// Whether the device has its features and the memory in `table`, and no ring.
    pub(super) fn lacks_rings(&self, table: &MemoryTable) -> bool {
        self.awaits_ring && !table.is_empty() && !self.has_sent_garbage_config
    }

    /// Returns the event for a device that lacks its rings, once.
    pub(super) fn check_rings(&mut self, table: &MemoryTable, rings: &[Vring]) -> Option<Event> {
        self.lacks_rings(table).then(|| {
            self.settle();
            Event::NotStarted(diagnose_missing_rings(rings))
        })
    }

    /// Returns the event for a connection that ends without having started the device.
    pub(super) fn check_connection(self, rings: &[Vring]) -> Option<Event> {
        // QEMU sends the call descriptors when it connects. A client that only queries sends none.
        let has_guest = rings.iter().any(|ring| ring.call.is_some() || ring.error.is_some());
        (has_guest && !self.is_settled && !self.has_sent_garbage_config)
            .then_some(Event::NotStarted(NO_DRIVER_OK))
    }
}

/// Returns the likely reason that the device was started with none of `rings`.
fn diagnose_missing_rings(rings: &[Vring]) -> &'static str {
    if rings.iter().any(|ring| ring.size != 0) {
        "the front end sent a queue's size, and did not start the queue: likely one of its areas is \
         outside guest memory"
    } else {
        "the driver set DRIVER_OK, and had enabled no queue: before DRIVER_OK, write 0 to QueueSel, \
         then the size and the three addresses, and last 1 to QueueReady (queue_enable on PCI); \
         only a legacy interface takes QueuePFN instead"
    }
}

/// Checks the `accepted` features of a driver that has set up a ring in `areas`.
pub(super) fn check_ring_features(
    device_type: DeviceType,
    offered: Features,
    accepted: Features,
    areas: &QueueAreas,
) -> Vec<Violation> {
    // QEMU implements the control queue itself, and does not pass its feature on.
    let implied = if device_type == DeviceType::NETWORK { net::CTRL_VQ } else { Features::empty() };
    let may_be_legacy =
        RingFormat::from_features(accepted) == RingFormat::Split && has_legacy_layout(areas);
    let has_features = !(accepted - Features::ANY_LAYOUT).is_empty();
    let (offered, accepted) = (offered | accepted | implied, accepted | implied);
    let violations = check_features(device_type, offered, accepted, may_be_legacy);
    let add_evidence = |violation: Violation| {
        if violation.rule() != rules::FEAT_VERSION_1 {
            return violation;
        }
        let hint = format!(
            "{}\nthe ring's layout shows that the interface is not legacy{}",
            violation.hint().unwrap_or_default(),
            // QEMU applies a virtio-mmio driver's features only at that step.
            if has_features {
                ""
            } else {
                "\nno feature is accepted, so possibly FEATURES_OK (8) was never set"
            }
        );
        violation.with_hint(hint)
    };
    violations.into_iter().map(add_evidence).collect()
}

/// The violation for a ring whose area `area_index` the front end has not shared.
pub(super) fn report_unshared_area(area_index: usize) -> Violation {
    let name = AREA_NAMES[area_index];
    let message = format!("the {name} lies in none of the memory that the front end shares");
    Violation::new(rules::QUEUE_MEMORY, message).with_hint(
        "its address was never written, or is not in guest RAM; vhost-user does not carry the \
         guest's address, and `inspect --qmp` shows it",
    )
}
