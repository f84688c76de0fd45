//! Inspects the devices of a running QEMU.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use virtq::wire::blk::SECTOR_SIZE;
use virtq::wire::{DeviceType, RingFormat, Status};
use virtq_emu::queue::inspect::{self, Finding, Progress, Subject, Suspect, Turn};
use virtq_emu::{BlkDevice, Violation, rules};

use super::device::{DeviceModel, DeviceStatus, QueueStatus};
use super::handshake::check_device;
use super::monitor::Monitor;
use super::report::{DeviceReport, GuestReport, QueueReport};
use super::sample::{DeviceSample, sample_devices};
use crate::qmp::{Refusal, plain};

#[derive(Deserialize)]
struct DeviceEntry {
    path: String,
}

pub fn inspect_guest(socket: &Path) -> Result<GuestReport> {
    // As it is pasted from QEMU's own option.
    let option_path =
        socket.to_str().and_then(|path| path.strip_prefix("unix:")?.split(',').next());
    let mut monitor = Monitor::connect(option_path.map_or(socket, Path::new))?;
    let models = list_devices(&mut monitor)?;
    monitor.load_memory_map()?;
    // QEMU may serve every queue when it resumes, so a stall must be seen before the pause.
    let mut samples = Vec::new();
    if monitor.is_running()? {
        samples = sample_devices(&mut monitor, &models)?;
    }
    let is_running = monitor.is_running()? && !samples.is_empty();
    for (model, sample) in models.iter().zip(&samples).filter(|_| is_running) {
        if let Some(device) = inspect_unpausable_device(&mut monitor, model, sample)? {
            return Ok(GuestReport { devices: vec![device], is_running });
        }
    }
    let mut devices: Vec<_> = monitor.run_paused(|monitor| {
        let samples = (0..).map(|index| samples.get(index).filter(|_| is_running));
        let inspect = |(model, sample): (&DeviceModel, _)| {
            let status = model.query_status(monitor)?;
            inspect_device(monitor, model, &status, sample)
        };
        models.iter().zip(samples).map(inspect).collect()
    })?;
    add_block_errors(&mut monitor, &mut devices)?;
    for (device, sample) in devices.iter_mut().zip(&samples) {
        confirm_missed_kicks(&mut monitor, device, sample);
    }
    Ok(GuestReport { devices, is_running })
}

fn list_devices(monitor: &mut Monitor) -> Result<Vec<DeviceModel>> {
    let entries: Vec<DeviceEntry> = match monitor.query("x-query-virtio", json!({})) {
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &Refusal| error.class == "CommandNotFound") =>
        {
            bail!("this is not QEMU 7.2 or later, which lists its queues; inspect a dump instead")
        }
        reply => reply?,
    };
    ensure!(!entries.is_empty(), "this QEMU has no virtio device");
    let mut paths: Vec<_> = entries.into_iter().map(|device| device.path).collect();
    paths.sort();
    paths.into_iter().map(|path| DeviceModel::query(monitor, path)).collect()
}

/// QEMU crashes if it pauses a vhost device whose queue was enabled after the back end started. Returns
/// the report on such a device, made while the guest runs.
fn inspect_unpausable_device(
    monitor: &mut Monitor,
    model: &DeviceModel,
    sample: &DeviceSample,
) -> Result<Option<DeviceReport>> {
    let has_no_ring =
        sample.status.iter_queues().all(|queue| sample.queues.get(&queue) == Some(&None));
    if !(model.is_vhost_only
        && sample.status.vhost_started
        && sample.is_status_static
        && has_no_ring)
    {
        return Ok(None);
    }
    // The back end runs no ring, so the non-vhost command has none to stop.
    let mut status = model.query_status(monitor)?;
    status.vhost_started = false;
    let mut device = inspect_device(monitor, model, &status, Some(sample))?;
    device
        .notes
        .push("QEMU would crash if it paused this device, so no other device was checked".into());
    Ok((!device.queues.is_empty()).then_some(device))
}

fn inspect_device(
    monitor: &mut Monitor,
    model: &DeviceModel,
    status: &DeviceStatus,
    sample: Option<&DeviceSample>,
) -> Result<DeviceReport> {
    let sample = sample.filter(|sample| sample.status.bits() == status.bits());
    let static_sample = sample.filter(|sample| sample.is_status_static);
    let mut device = DeviceReport {
        name: status.name.clone(),
        path: model.path.clone(),
        status: status.iter_status_names().map(String::from).collect(),
        features: status.guest_features.list_names(status.device_type()),
        is_checked: !status.is_translated(monitor),
        has_failed: status.broken || status.bits().contains(Status::NEEDS_RESET),
        ..DeviceReport::default()
    };
    // After FAILED, the driver may have freed the rings.
    let has_rings = device.is_checked && !status.bits().contains(Status::FAILED);
    for queue in status.iter_queues().filter(|_| has_rings) {
        let Some(reply) = model.query_queue(monitor, status, queue)? else { continue };
        let Some(mut subject) = build_subject(model, status, &reply) else { continue };
        let ring = sample.and_then(|sample| sample.queues.get(&queue)?.as_ref());
        let is_static = status.serves_on_kick(queue)
            && !status.disabled
            && ring.is_some_and(|ring| ring.areas == subject.areas && ring.is_unchanged(monitor));
        // QEMU's own entropy device leaves requests in the ring while its rate limit holds, and only a
        // split ring shows that it has seen them.
        let may_be_throttled = status.device_type() == DeviceType::ENTROPY && !subject.has_back_end;
        let is_packed = subject.format == RingFormat::Packed;
        let is_ready = status.bits().contains(Status::DRIVER_OK);
        // A file system holds a request for a lock until the lock is free.
        let may_hold = may_be_throttled || status.device_type() == DeviceType::FS;
        subject.is_stalled = is_static && is_ready && !may_hold;
        subject.is_interrupt_acknowledged = status.is_request_queue(queue)
            && static_sample.is_some_and(|sample| !sample.status.has_pending_interrupt());
        if let Some(progress) = &mut subject.progress {
            progress.is_overdue &= is_static && is_ready && !(may_be_throttled && is_packed);
        }
        // With no back end to ask, QEMU guesses its position from the ring.
        if is_ready
            && model.is_vhost_only
            && sample.is_some_and(|sample| !sample.status.vhost_started)
        {
            (subject.progress, subject.next_used) = (None, None);
        }

        let inspection = inspect::inspect(monitor, &subject);
        let mut inspection =
            inspection.with_context(|| format!("queue {queue} of {}", plain(&model.path)))?;
        if status.disabled && inspection.outstanding != 0 {
            let message = "requests are offered, and the device may not reach memory";
            let hint = "set bus mastering, bit 2 of the PCI command register";
            inspection.violations.push(Violation::new(rules::PCI_COMMAND, message).with_hint(hint));
        } else if subject.is_stalled && inspection.outstanding != 0 && subject.progress.is_none() {
            let note =
                "the ring has not moved for a second, and QEMU does not know the device's position";
            inspection.notes.push(note.into());
        }
        device.queues.push((queue, QueueReport { subject, inspection }));
    }
    check_device(monitor, model, status, static_sample, &mut device);
    Ok(device)
}

/// Returns the queue, if the driver has enabled it. `is_overdue` reflects QEMU's state alone.
fn build_subject(
    model: &DeviceModel,
    status: &DeviceStatus,
    reply: &QueueStatus,
) -> Option<Subject> {
    let mut subject = Subject::new(status.format(), reply.areas()?);
    let is_packed = subject.format == RingFormat::Packed;
    subject.features = Some(status.features());
    if status.device_type() == DeviceType::BLOCK {
        subject.request_validator = Some(BlkDevice::check_request_lens);
    }
    subject.is_big_endian = status.is_big_endian();
    subject.has_back_end = model.has_back_end(status);
    // For a back end's split ring, QEMU copies it from the ring. For a packed ring it is 0 if the back end
    // does not report it, as with DPDK.
    subject.next_used =
        reply.used_idx.filter(|&used| !subject.has_back_end || is_packed && used != 0);
    subject.progress = reply.last_avail_idx.map(|next| Progress {
        next,
        // On a packed ring, QEMU does not count what a vhost back end holds.
        is_busy: reply.inuse != 0 || is_packed && reply.used_idx.is_some_and(|used| used != next),
        has_failed: status.broken,
        // It has read the available index, and left the requests, if that is further on.
        is_overdue: is_packed || reply.shadow_avail_idx == Some(next),
    });
    Some(subject)
}

/// Notes the requests that QEMU's own disks have failed, or served with no data. Its counters survive a reset,
/// so an earlier driver may have made them.
fn add_block_errors(monitor: &mut Monitor, devices: &mut [DeviceReport]) -> Result<()> {
    let disks: Value = monitor.query("query-blockstats", json!({}))?;
    for disk in disks.as_array().into_iter().flatten() {
        let Some(device) = devices.iter_mut().find(|device| disk["qdev"] == device.path) else {
            continue;
        };
        let get_counter = |name: String| disk["stats"][name].as_u64().unwrap_or(0);
        for (kind, name) in [("rd", "reads"), ("wr", "writes")] {
            // Any other request covers at least a sector.
            let sector_count = get_counter(format!("{kind}_bytes")) / SECTOR_SIZE as u64;
            if get_counter(format!("{kind}_operations")) > sector_count {
                device.notes.push(format!(
                    "QEMU has served {name} with no data\n\
                     a read has type 0 and WRITE on its data, and a write has type 1 and no WRITE"
                ));
            }
        }
        for (prefix, cause) in [
            (
                "invalid",
                "as invalid: data is whole sectors within the capacity, and a status byte follows it",
            ),
            ("failed", "because of the host's storage, or a read-only disk"),
        ] {
            let get_count = |kind| get_counter(format!("{prefix}_{kind}_operations"));
            let [read_count, write_count] = ["rd", "wr"].map(get_count);
            if (read_count, write_count) != (0, 0) {
                device.notes.push(format!(
                    "QEMU has failed requests ({read_count} read, {write_count} write) {cause}"
                ));
            }
        }
    }
    Ok(())
}

/// A back end that has stopped leaves the same ring as a missed kick. QEMU kicks every vhost queue when
/// it resumes, so the kick was the cause only if the ring then moves.
fn confirm_missed_kicks(monitor: &mut Monitor, device: &mut DeviceReport, sample: &DeviceSample) {
    for (index, QueueReport { subject, inspection }) in &mut device.queues {
        let is_kick = |violation: &Violation| violation.rule() == rules::QUEUE_KICK;
        if subject.has_back_end
            && let Some(position) = inspection.violations.iter().position(is_kick)
            && let Some(Some(ring)) = sample.queues.get(index)
            && !ring.wait_for_change(monitor)
        {
            inspection.violations.remove(position);
            (inspection.turn, inspection.reason) = (Turn::Device, "it has stopped".into());
            inspection.findings.push(Finding {
                suspect: Suspect::Unknown,
                message: "the back end takes no request, even after a kick from QEMU".into(),
                hint: "it has failed, or has rejected something that the driver did; see its log"
                    .into(),
            });
        }
    }
}
