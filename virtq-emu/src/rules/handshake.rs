//! Checks of the device status and the feature bits, which need no history of register accesses.
//!
//! ```
//! use virtq::wire::{DeviceType, Features, net};
//! use virtq_emu::rules::{self, handshake};
//!
//! let accepted = Features::VERSION_1 | net::CTRL_RX;
//! let offered = accepted | net::CTRL_VQ;
//! let violations = handshake::check_features(DeviceType::NETWORK, offered, accepted, false);
//! assert_eq!(violations[0].rule(), rules::FEAT_DEPENDENCY);
//! ```

use virtq::wire::{DeviceType, Features, QueueAreas, Status, split};

use super::table as rules;
use super::violation::Violation;

/// Feature bits, and the bits of which each of them requires at least one. These are the dependencies
/// that the standard states. A `virtq` driver applies a stricter table.
#[rustfmt::skip]
const DEPENDENCIES: &[(DeviceType, &[u32], &[u32])] = &[
    (DeviceType::NETWORK, &[7, 8, 10, 54, 55], &[1]),
    (DeviceType::NETWORK, &[9], &[7, 8]),
    (DeviceType::NETWORK, &[11, 12, 14, 56], &[0]),
    (DeviceType::NETWORK, &[13, 61], &[11, 12]),
    (DeviceType::NETWORK, &[18, 19, 21, 22, 23, 51, 52, 53, 60], &[17]),
    (DeviceType::NETWORK, &[51], &[57, 60]),
    (DeviceType::BLOCK, &[19], &[18]),
    (DeviceType::GPU, &[4], &[0]),
    (DeviceType::GPU, &[5], &[3]),
    // Crypto, and CAN.
    (DeviceType(20), &[1, 2, 3, 4, 5], &[0]),
    (DeviceType(36), &[2], &[0]),
];

/// Returns each rule that a driver violates by accepting `accepted` from a device that offers `offered`.
pub fn check_features(
    device_type: DeviceType,
    offered: Features,
    accepted: Features,
    is_legacy: bool,
) -> Vec<Violation> {
    let mut violations = Vec::new();
    if !offered.contains(accepted) {
        let names = (accepted - offered).display(device_type);
        let message = format!("the driver accepts features that are not offered: {names}");
        violations.push(
            Violation::new(rules::FEAT_SUBSET, message)
                .with_hint("write the offered features ANDed with those that the driver knows"),
        );
    }
    if !is_legacy && (offered - accepted).contains(Features::VERSION_1) {
        violations.push(
            Violation::new(rules::FEAT_VERSION_1, "the driver does not accept VERSION_1")
                .with_hint("it is bit 32: bit 0 of the second feature word"),
        );
    }
    let collect_bits = |bits: &[u32]| bits.iter().copied().map(Features::bit).collect::<Features>();
    for &(_, dependents, required) in DEPENDENCIES.iter().filter(|entry| entry.0 == device_type) {
        let (dependents, required) =
            (collect_bits(dependents) & accepted & offered, collect_bits(required));
        if !dependents.is_empty() && !accepted.intersects(required) {
            let hint = match offered.intersects(required) {
                true => "accept the required feature too, or decline those that depend on it",
                false => "decline them: the device does not offer the required feature",
            };
            let required = required.display(device_type).to_string().replace(" | ", " or ");
            let dependents = dependents.display(device_type);
            let message = format!("the driver accepts {dependents} without {required}");
            violations.push(Violation::new(rules::FEAT_DEPENDENCY, message).with_hint(hint));
        }
    }
    violations
}

/// Checks that each bit of `status` comes with the bits that precede it in the handshake.
pub fn check_status(status: Status, is_legacy: bool) -> Result<(), Violation> {
    let features_ok = if is_legacy { Status::empty() } else { Status::FEATURES_OK };
    let steps = [Status::ACKNOWLEDGE, Status::DRIVER, features_ok, Status::DRIVER_OK];
    let reached_count = steps.iter().rposition(|&step| status.intersects(step)).unwrap_or(0);
    let missing = steps[..reached_count].iter().copied().collect::<Status>() - status;
    if missing.is_empty() {
        return Ok(());
    }
    let message =
        format!("the status is {}, without {}", format_status(status), format_status(missing));
    Err(Violation::new(rules::INIT_ORDER, message).with_hint(
        "add each bit to those already set: ACKNOWLEDGE (1), DRIVER (2), on a modern device \
         FEATURES_OK (8), and DRIVER_OK (4)",
    ))
}

/// Returns why a device with `status` serves no request, unless it is running. This is not a
/// violation, since its driver may still be initializing it.
pub fn diagnose_status(status: Status, has_ready_queue: bool) -> Option<&'static str> {
    Some(if status.contains(Status::NEEDS_RESET) {
        "the device has stopped with NEEDS_RESET, until the driver resets it"
    } else if status.contains(Status::FAILED) {
        "the driver has set FAILED, and abandoned the device"
    } else if status.is_empty() {
        "the status is 0: no driver has started the handshake, or the driver has reset the device"
    } else if !status.contains(Status::DRIVER_OK) {
        "the driver has not set DRIVER_OK (4), which ends the handshake and starts the device"
    } else if !has_ready_queue {
        "the driver has set DRIVER_OK, and has enabled no queue: select a queue, write its size \
         and addresses, and then write 1 to QueueReady or queue_enable"
    } else {
        return None;
    })
}

/// Whether a legacy interface could describe this split ring. It takes one address, and the available
/// and used rings follow the descriptor table (§2.7.2). Any other layout implies a modern interface.
pub fn has_legacy_layout(areas: &QueueAreas) -> bool {
    let table_len = areas.size.entries() * size_of::<split::Descriptor>();
    areas.descriptors.get().checked_add(table_len as u64) == Some(areas.driver.get())
        && areas.device.get() > areas.driver.get()
}

/// Returns the names of the bits that are set in `status`.
pub fn format_status(status: Status) -> String {
    let names: Vec<_> = status.iter_names().map(|(name, _)| name).collect();
    if names.is_empty() { status.bits().to_string() } else { names.join("|") }
}
