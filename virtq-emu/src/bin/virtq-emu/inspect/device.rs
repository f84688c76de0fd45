//! What QEMU reports about a virtio device and its queues.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use virtq::wire::{
    DeviceAddress, DeviceType, Features, InterruptCause, QueueAreas, QueueSize, RingFormat, Status,
};

use super::monitor::Monitor;

/// QEMU's limit on a device's queues.
const MAX_QUEUES: u16 = 1024;

const SCSI: DeviceType = DeviceType(8);

/// The features that QEMU names, and that `virtq` does not or names differently.
const QEMU_FEATURES: [(&str, u32); 3] =
    [("NOTIFY_ON_EMPTY", 24), ("IOMMU_PLATFORM", 33), ("SR_IOV", 37)];

/// The properties of a device that do not change while the guest runs.
pub struct DeviceModel {
    pub path: String,
    /// The QOM path of its transport.
    pub proxy_path: String,
    /// Its QOM type is `vhost-*`, so QEMU never serves its queues.
    pub is_vhost_only: bool,
    pub transport: Transport,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Mmio { is_legacy: bool },
    Pci { is_transitional: bool, has_msix: bool },
    Other,
}

/// The reply to `x-query-virtio-status`.
#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub struct DeviceStatus {
    pub name: String,
    device_id: u32,
    device_endian: String,
    num_vqs: u16,
    pub guest_features: FeatureList,
    pub host_features: Option<FeatureList>,
    backend_features: FeatureList,
    status: StatusList,
    #[serde(default)]
    isr: u8,
    #[serde(default)]
    pub queue_sel: u16,
    pub vhost_started: bool,
    pub broken: bool,
    pub disabled: bool,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub struct FeatureList {
    transports: Vec<String>,
    #[serde(default)]
    dev_features: Vec<String>,
    #[serde(default)]
    unknown_dev_features: u64,
}

#[derive(Deserialize, PartialEq)]
struct StatusList {
    statuses: Vec<String>,
}

/// The reply to either of QEMU's queue status commands.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct QueueStatus {
    #[serde(alias = "num")]
    vring_num: u16,
    #[serde(alias = "desc-phys")]
    vring_desc: u64,
    #[serde(alias = "avail-phys")]
    vring_avail: u64,
    #[serde(alias = "used-phys")]
    vring_used: u64,
    pub last_avail_idx: Option<u16>,
    pub shadow_avail_idx: Option<u16>,
    pub used_idx: Option<u16>,
    #[serde(default)]
    pub inuse: u32,
}

impl DeviceModel {
    pub fn query(monitor: &mut Monitor, path: String) -> Result<Self> {
        let mut get_property = |path: &str, property| monitor.get_property(path, property);
        let is_vhost_only =
            get_property(&path, "type")?.as_str().is_some_and(|name| name.starts_with("vhost"));
        let bus = get_property(&path, "parent_bus")?;
        let proxy = bus.as_str().and_then(|bus| Path::new(bus).parent()?.to_str()).unwrap_or("");
        let transport = if let Value::Bool(is_legacy) = get_property(proxy, "force-legacy")? {
            Transport::Mmio { is_legacy }
        } else if let Some(mode @ ("on" | "off")) = get_property(proxy, "disable-legacy")?.as_str()
        {
            let has_msix = get_property(proxy, "vectors")? != 0;
            Transport::Pci { is_transitional: mode == "off", has_msix }
        } else {
            Transport::Other
        };
        Ok(Self { path, proxy_path: proxy.into(), is_vhost_only, transport })
    }

    pub fn query_status(&self, monitor: &mut Monitor) -> Result<DeviceStatus> {
        monitor.query("x-query-virtio-status", json!({ "path": self.path }))
    }

    /// Returns `None` if QEMU has no status for `queue`.
    pub fn query_queue(
        &self,
        monitor: &mut Monitor,
        status: &DeviceStatus,
        queue: u16,
    ) -> Result<Option<QueueStatus>> {
        // The non-vhost command asks a vhost back end for its position, which stops the ring permanently.
        let command = match status.vhost_started {
            true => "x-query-virtio-vhost-queue-status",
            false => "x-query-virtio-queue-status",
        };
        monitor
            .query_optional(command, json!({ "path": self.path, "queue": queue }))
            .context("cannot read a queue's status")
    }

    pub fn has_back_end(&self, status: &DeviceStatus) -> bool {
        self.is_vhost_only || !status.backend_features.transports.is_empty()
    }
}

impl DeviceStatus {
    pub fn device_type(&self) -> DeviceType {
        DeviceType(self.device_id)
    }

    pub fn iter_queues(&self) -> impl Iterator<Item = u16> + use<> {
        0..self.num_vqs.min(MAX_QUEUES)
    }

    pub fn iter_status_names(&self) -> impl Iterator<Item = &str> {
        iter_names(&self.status.statuses, "_S_")
    }

    pub fn bits(&self) -> Status {
        self.iter_status_names().filter_map(Status::from_name).collect()
    }

    pub fn features(&self) -> Features {
        self.guest_features.decode(self.device_type()).0
    }

    pub fn format(&self) -> RingFormat {
        RingFormat::from_features(self.features())
    }

    pub fn is_big_endian(&self) -> bool {
        self.device_endian == "big" && !self.features().contains(Features::VERSION_1)
    }

    /// With MSI-X no driver reads the ISR, so this stays true after the first interrupt.
    pub fn has_pending_interrupt(&self) -> bool {
        InterruptCause::from_bits_truncate(self.isr).contains(InterruptCause::QUEUE)
    }

    pub fn is_translated(&self, monitor: &Monitor) -> bool {
        monitor.has_iommu && self.features().contains(Features::ACCESS_PLATFORM)
    }

    /// Whether the driver waits for each of the queue's requests, which the device serves at once.
    pub fn is_request_queue(&self, queue: u16) -> bool {
        match self.device_type() {
            DeviceType::BLOCK | DeviceType::GPU | DeviceType::NINE_P | DeviceType::ENTROPY => true,
            SCSI => queue != 1,
            _ => false,
        }
    }

    /// Whether a kick makes the device serve the queue. Other queues hold buffers for input, which stay
    /// available until input arrives.
    pub fn serves_on_kick(&self, queue: u16) -> bool {
        match self.device_type() {
            DeviceType::NETWORK | DeviceType::CONSOLE | DeviceType::INPUT => queue % 2 == 1,
            DeviceType::BALLOON => queue < 2,
            DeviceType::FS => true,
            _ => self.is_request_queue(queue),
        }
    }
}

/// Strips each of QEMU's `PREFIX{separator}NAME: description` strings to its name.
fn iter_names<'a>(entries: &'a [String], separator: &'a str) -> impl Iterator<Item = &'a str> {
    let symbols = entries.iter().filter_map(|entry| entry.split(':').next());
    symbols.filter_map(move |symbol| Some(symbol.strip_prefix("VIRTIO")?.split_once(separator)?.1))
}

impl FeatureList {
    /// Returns the bits, and the names whose bit is unknown. QEMU gives each feature in only one form.
    pub fn decode(&self, device_type: DeviceType) -> (Features, Vec<&str>) {
        let mut features = Features::from_bits_retain(self.unknown_dev_features);
        let mut unknown_names = Vec::new();
        for name in iter_names(&self.dev_features, "_F_").chain(iter_names(&self.transports, "_F_"))
        {
            let has_name = |&bit: &u32| {
                QEMU_FEATURES.contains(&(name, bit))
                    || Features::bit(bit).display(device_type).to_string() == name
            };
            match (0..u64::BITS).find(has_name) {
                Some(bit) => features |= Features::bit(bit),
                None => unknown_names.push(name),
            }
        }
        (features, unknown_names)
    }

    pub fn list_names(&self, device_type: DeviceType) -> Vec<String> {
        let (features, unknown_names) = self.decode(device_type);
        let bits = (0..u64::BITS).filter(|&bit| features.contains(Features::bit(bit)));
        let names = bits.map(|bit| match QEMU_FEATURES.iter().find(|feature| feature.1 == bit) {
            Some((name, _)) if Features::bit(bit) != Features::ACCESS_PLATFORM => name.to_string(),
            _ => Features::bit(bit).display(device_type).to_string(),
        });
        unknown_names.into_iter().map(String::from).chain(names).collect()
    }
}

impl QueueStatus {
    /// Returns `None` if the driver has not enabled the queue.
    pub fn areas(&self) -> Option<QueueAreas> {
        let addresses = [self.vring_desc, self.vring_avail, self.vring_used];
        let size = QueueSize::new(self.vring_num).filter(|_| addresses != [0; 3])?;
        let [descriptors, driver, device] = addresses.map(DeviceAddress::new);
        Some(QueueAreas { size, descriptors, driver, device })
    }
}
