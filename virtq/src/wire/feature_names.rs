//! Feature bits by name.

use core::fmt;

use super::common::{DeviceType, Features};

/// Each device type's own bits (§5), named without their `VIRTIO_*_F_` prefix.
#[rustfmt::skip]
const DEVICE_FEATURES: &[(DeviceType, &[(u32, &str)])] = &[
    (DeviceType::NETWORK, &[
        (0, "CSUM"), (1, "GUEST_CSUM"), (2, "CTRL_GUEST_OFFLOADS"), (3, "MTU"), (5, "MAC"), (6, "GSO"),
        (7, "GUEST_TSO4"), (8, "GUEST_TSO6"), (9, "GUEST_ECN"), (10, "GUEST_UFO"), (11, "HOST_TSO4"),
        (12, "HOST_TSO6"), (13, "HOST_ECN"), (14, "HOST_UFO"), (15, "MRG_RXBUF"), (16, "STATUS"),
        (17, "CTRL_VQ"), (18, "CTRL_RX"), (19, "CTRL_VLAN"), (20, "CTRL_RX_EXTRA"), (21, "GUEST_ANNOUNCE"),
        (22, "MQ"), (23, "CTRL_MAC_ADDR"), (50, "DEVICE_STATS"), (52, "VQ_NOTF_COAL"), (53, "NOTF_COAL"),
        (54, "GUEST_USO4"), (55, "GUEST_USO6"), (56, "HOST_USO"), (57, "HASH_REPORT"), (59, "GUEST_HDRLEN"),
        (60, "RSS"), (61, "RSC_EXT"), (62, "STANDBY"), (63, "SPEED_DUPLEX"),
    ]),
    (DeviceType::BLOCK, &[
        (0, "BARRIER"), (1, "SIZE_MAX"), (2, "SEG_MAX"), (4, "GEOMETRY"), (5, "RO"), (6, "BLK_SIZE"),
        (7, "SCSI"), (9, "FLUSH"), (10, "TOPOLOGY"), (11, "CONFIG_WCE"), (12, "MQ"), (13, "DISCARD"),
        (14, "WRITE_ZEROES"), (16, "SECURE_ERASE"), (17, "ZONED"),
    ]),
    (DeviceType::CONSOLE, &[(0, "SIZE"), (1, "MULTIPORT"), (2, "EMERG_WRITE")]),
    (DeviceType::BALLOON, &[
        (0, "MUST_TELL_HOST"), (1, "STATS_VQ"), (2, "DEFLATE_ON_OOM"), (3, "FREE_PAGE_HINT"), (4, "PAGE_POISON"),
        (5, "PAGE_REPORTING"),
    ]),
    (DeviceType::NINE_P, &[(0, "MOUNT_TAG")]),
    (DeviceType::FS, &[(0, "NOTIFICATION")]),
    (DeviceType::RTC, &[(0, "ALARM")]),
    (DeviceType::GPU, &[
        (0, "VIRGL"), (1, "EDID"), (2, "RESOURCE_UUID"), (3, "RESOURCE_BLOB"), (4, "CONTEXT_INIT"),
    ]),
    (DeviceType::VSOCK, &[(0, "STREAM"), (1, "SEQPACKET"), (2, "NO_IMPLIED_STREAM")]),
];

impl Features {
    /// Formats the bits by name, as a device of `device_type` defines them.
    ///
    /// ```
    /// use virtq::{DeviceType, Features, wire::blk};
    ///
    /// let features = blk::FLUSH | Features::VERSION_1 | Features::bit(23);
    /// assert_eq!(features.display(DeviceType::BLOCK).to_string(), "FLUSH | bit 23 | VERSION_1");
    /// ```
    pub fn display(self, device_type: DeviceType) -> impl fmt::Display + fmt::Debug {
        fmt::from_fn(move |f| self.write_names(f, Some(device_type)))
    }

    fn write_names(
        self,
        f: &mut fmt::Formatter<'_>,
        device_type: Option<DeviceType>,
    ) -> fmt::Result {
        let mut separator = "";
        for bit in (0..u64::BITS).filter(|&bit| self.contains(Self::bit(bit))) {
            f.write_str(core::mem::replace(&mut separator, " | "))?;
            let mut own_names = DEVICE_FEATURES.iter().filter_map(|&(owner, names)| {
                Some((owner, names.iter().find(|&&(number, _)| number == bit)?.1))
            });
            if let Some((name, _)) = Self::bit(bit).iter_names().next() {
                f.write_str(name)?;
            } else if let Some((_, name)) =
                own_names.clone().find(|&(owner, _)| Some(owner) == device_type)
            {
                f.write_str(name)?;
            } else {
                write!(f, "bit {bit}")?;
                if device_type.is_none()
                    && let Some((owner, name)) = own_names.next()
                {
                    write!(f, " ({owner} {name}")?;
                    own_names.try_for_each(|(owner, name)| write!(f, ", {owner} {name}"))?;
                    f.write_str(")")?;
                }
            }
        }
        if self.is_empty() { f.write_str("none") } else { Ok(()) }
    }
}

/// With no device type, a device-specific bit is shown with each of its meanings.
impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_names(f, None)
    }
}
