//! Checks a device as a whole: its status, its features, its back end and its interrupt line.

use virtq::wire::{DeviceType, Features, Status};
use virtq_emu::queue::inspect::{Suspect, Turn};
use virtq_emu::rules::handshake::{
    check_features, check_status, diagnose_status, format_status, has_legacy_layout,
};
use virtq_emu::{Violation, rules};

use super::device::{DeviceModel, DeviceStatus, Transport};
use super::monitor::Monitor;
use super::plic;
use super::report::DeviceReport;
use super::sample::DeviceSample;

/// Adds the device's own violations, findings and notes to `report`, which has its queues. `sample` is
/// `None` unless the guest ran and the status stayed the same.
pub fn check_device(
    monitor: &mut Monitor,
    model: &DeviceModel,
    status: &DeviceStatus,
    sample: Option<&DeviceSample>,
    report: &mut DeviceReport,
) {
    let Some(offered) = &status.host_features else { return };
    let (bits, device_type) = (status.bits(), status.device_type());
    if bits.contains(Status::FAILED) {
        let hint = "the driver rejected the device, or the device misbehaved; see the guest's log";
        return report.add_finding(Suspect::Unknown, "the driver has set FAILED", hint);
    }
    // Linux sets ACKNOWLEDGE on a device that it has no driver for.
    if Status::ACKNOWLEDGE.contains(bits) && report.queues.is_empty() {
        return report.notes.push(describe_unused_device(model.transport));
    }

    let (accepted, unknown_names) = status.guest_features.decode(device_type);
    let offered = offered.decode(device_type).0;
    let is_legacy = is_legacy(model.transport, offered, accepted, report);
    report.violations.extend(check_status(bits, is_legacy).err());
    // On virtio-mmio, QEMU learns the features only with FEATURES_OK.
    if bits.contains(Status::FEATURES_OK) || is_legacy {
        let violations = check_features(device_type, offered | accepted, accepted, is_legacy);
        let is_proven = |violation: &Violation| {
            violation.rule() != rules::FEAT_DEPENDENCY || unknown_names.is_empty()
        };
        report.violations.extend(violations.into_iter().filter(is_proven));
    }
    if !report.is_checked {
        return;
    }

    if !bits.contains(Status::DRIVER_OK) {
        check_incomplete_handshake(bits, is_legacy, sample.is_some(), report);
    } else if report.queues.is_empty() {
        let hint = describe_queue_setup(model.transport, is_legacy, status.queue_sel);
        report.add_finding(Suspect::Driver, "DRIVER_OK is set, and no queue is enabled", &hint);
    } else if let Some(sample) = sample {
        check_back_end(model, sample, report);
        report.notes.extend(describe_pending_interrupt(monitor, model, sample, report));
        // A driver reads a disk as it starts, and may leave other devices unused.
        if device_type == DeviceType::BLOCK
            && report.queues.iter().all(|(_, queue)| queue.inspection.is_zeroed)
        {
            report.notes.push("no request has reached the disk\nif the driver has submitted one, the addresses that it \
                 gave the device are not those of its rings: they point at zeroed memory".into());
        }
    }
}

/// Describes a wired interrupt that stays pending while no queue moves.
fn describe_pending_interrupt(
    monitor: &mut Monitor,
    model: &DeviceModel,
    sample: &DeviceSample,
    report: &DeviceReport,
) -> Option<String> {
    let is_wired =
        matches!(model.transport, Transport::Mmio { .. } | Transport::Pci { has_msix: false, .. });
    let is_static = |(queue, _): &(u16, _)| sample.queues.contains_key(queue);
    if !(is_wired && sample.status.has_pending_interrupt() && report.queues.iter().all(is_static)) {
        return None;
    }
    // The note holds without the controller's state, so an error in reading that is not fatal.
    let cause = plic::diagnose_interrupt(monitor, &model.proxy_path).ok().flatten();
    let cause = cause.as_deref().unwrap_or(
        "enable the line in the interrupt controller, and have the handler write InterruptACK (MMIO) \
         or read the ISR (PCI), and then signal the end of the interrupt to the controller",
    );
    Some(format!(
        "the device's interrupt is pending, and the driver does not acknowledge it; unless it polls, \
         or the guest has panicked:\n{cause}"
    ))
}

/// Returns whether the driver may be using the legacy interface. QEMU does not say which interface
/// of a transitional device is in use.
fn is_legacy(
    transport: Transport,
    offered: Features,
    accepted: Features,
    report: &DeviceReport,
) -> bool {
    match transport {
        Transport::Mmio { is_legacy } => is_legacy,
        Transport::Pci { is_transitional: false, .. } => false,
        _ if accepted.contains(Features::VERSION_1) => false,
        _ => {
            !offered.contains(Features::VERSION_1)
                || report.queues.iter().all(|(_, queue)| has_legacy_layout(&queue.subject.areas))
        }
    }
}

fn check_incomplete_handshake(
    bits: Status,
    is_legacy: bool,
    is_static: bool,
    report: &mut DeviceReport,
) {
    let cause = diagnose_status(bits, !report.queues.is_empty()).unwrap_or_default();
    // A device takes a request only after a kick.
    let was_kicked = report.queues.iter().any(|(_, queue)| {
        queue.subject.progress.is_some_and(|progress| progress.next != 0 || progress.is_busy)
    });
    if was_kicked && !is_legacy {
        let message = format!("a queue has been kicked, and the status is {}", format_status(bits));
        let hint = "set DRIVER_OK (4) after enabling the queues; QEMU tolerates this, and other devices \
                    do not";
        report.violations.push(Violation::new(rules::INIT_NO_EARLY_KICK, message).with_hint(hint));
    } else if is_static && !was_kicked {
        report.add_finding(Suspect::Driver, "the handshake has stopped before DRIVER_OK", cause);
    } else {
        report.notes.push(cause.into());
    }
    if !was_kicked {
        report.override_turns(Turn::Driver, "the device is waiting for DRIVER_OK");
    }
}

/// Detects a vhost back end that is not running, or that was not given a queue.
fn check_back_end(model: &DeviceModel, sample: &DeviceSample, report: &mut DeviceReport) {
    if !model.is_vhost_only {
        return;
    }
    if !sample.status.vhost_started {
        // QEMU cannot start a back end on a ring that it cannot map.
        if report.queues.iter().all(|(_, queue)| queue.inspection.violations.is_empty()) {
            let hint = "it has exited, or QEMU could not start it; see its log and QEMU's";
            report.add_finding(Suspect::Device, "the vhost back end is not running", hint);
            report.override_turns(Turn::Device, "its back end is not running");
        }
        return;
    }
    for (index, queue) in &mut report.queues {
        let started_areas =
            sample.queues.get(index).map(|ring| ring.as_ref().map(|ring| ring.areas));
        if started_areas.is_some_and(|areas| areas != Some(queue.subject.areas)) {
            let message = "the queue was enabled after DRIVER_OK, so the back end was not given it";
            let violation = Violation::new(rules::INIT_ORDER, message);
            queue.inspection.violations.push(violation.with_hint("set DRIVER_OK last"));
            queue.inspection.turn = Turn::Driver;
            queue.inspection.reason = "the device does not know the queue".into();
        }
    }
}

fn describe_unused_device(transport: Transport) -> String {
    let hint = match transport {
        Transport::Mmio { is_legacy: true } => {
            "\nit is legacy (Version 1); a modern driver needs -global virtio-mmio.force-legacy=false"
        }
        Transport::Mmio { is_legacy: false } => {
            "\nit is modern (Version 2), with no legacy interface"
        }
        _ => "",
    };
    format!("no driver has started the device{hint}")
}

fn describe_queue_setup(transport: Transport, is_legacy: bool, selector: u16) -> String {
    let steps = match (transport, is_legacy) {
        (Transport::Mmio { .. }, false) => {
            "write QueueSel, the size and the three addresses, and then 1 to QueueReady\n\
             this device is modern, so it ignores QueuePFN"
        }
        (Transport::Mmio { .. }, true) => {
            "write GuestPageSize, QueueSel and the size, and then the page number to QueuePFN\n\
             this device is legacy, so it ignores QueueReady"
        }
        (_, false) => {
            "write queue_select, the size and the three addresses, and then 1 to queue_enable"
        }
        (_, true) => {
            "write queue_select, and then the addresses and queue_enable, or the legacy page number"
        }
    };
    match selector {
        0 => steps.into(),
        _ => format!("queue {selector} is selected, and queues are counted from 0\n{steps}"),
    }
}
