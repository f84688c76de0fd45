//! The real-time clock (§5.23). It has no configuration space, and its messages are little-endian on
//! every interface. Times are in nanoseconds.

use super::{Features, Le16, Le64, QueueIndex};

/// The device has alarms, and [`ALARMQ`].
pub const ALARM: Features = Features::bit(0);

/// Requests and their responses.
pub const REQUESTQ: QueueIndex = QueueIndex(0);
/// Alarm notifications.
pub const ALARMQ: QueueIndex = QueueIndex(1);

/// In [`RespCrossCap::flags`]: the clock can be read together with the counter.
pub const FLAG_CROSS_CAP: u8 = 1;
/// In [`RespClockCap::flags`]: the clock has an alarm.
pub const FLAG_ALARM_CAP: u8 = 1;
/// In the `flags` of an alarm message: the alarm is enabled.
pub const FLAG_ALARM_ENABLED: u8 = 1;

/// A clock's number. A device's clocks are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClockId(pub u16);

/// A clock's time standard. All but [`MONOTONIC`](Self::MONOTONIC) count from 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClockType(pub u8);

impl ClockType {
    /// UTC, which steps at a leap second.
    pub const UTC: Self = Self(0);
    /// International Atomic Time.
    pub const TAI: Self = Self(1);
    /// The time since an unspecified epoch, which never decreases.
    pub const MONOTONIC: Self = Self(2);
    /// UTC, with each leap second spread out as its [`Smearing`] specifies.
    pub const UTC_SMEARED: Self = Self(3);
    /// UTC, which may step or smear at each leap second.
    pub const UTC_MAYBE_SMEARED: Self = Self(4);
}

/// How a [`ClockType::UTC_SMEARED`] clock spreads out a leap second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Smearing(pub u8);

impl Smearing {
    /// It is not specified, or the clock has another type.
    pub const UNSPECIFIED: Self = Self(0);
    /// Linearly, from the noon before to the noon after.
    pub const NOON_LINEAR: Self = Self(1);
    /// Linearly, over the last 1000 seconds of the day.
    pub const UTC_SLS: Self = Self(2);
}

/// A CPU's hardware counter, for cross-timestamps. 0xf0 to 0xfe are implementation-specific.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Counter(pub u8);

impl Counter {
    /// Arm's `CNTVCT_EL0`.
    pub const ARM_VCT: Self = Self(0);
    /// The x86 time-stamp counter.
    pub const X86_TSC: Self = Self(1);
}

crate::wire_struct! {
    /// The start of every request and notification, and the whole of [`REQ_CFG`](Self::REQ_CFG).
    #[doc(alias = "virtio_rtc_req_head", alias = "virtio_rtc_notif_head")]
    #[repr(C, align(2))]
    pub struct Head: size 8, align 2 {
        /// One of this type's constants.
        0 => msg_type: Le16,
        /// Zero.
        2 => reserved: [u8; 6],
    }

    /// A message that only names a clock: `REQ_READ`, `REQ_CLOCK_CAP`, `REQ_READ_ALARM` or `NOTIF_ALARM`.
    #[doc(alias = "virtio_rtc_req_read", alias = "virtio_rtc_notif_alarm")]
    #[repr(C, align(2))]
    pub struct ClockMessage: size 16, align 2 {
        /// The message type.
        0 => head: Head,
        /// A [`ClockId`].
        8 => clock_id: Le16,
        /// Zero.
        10 => reserved: [u8; 6],
    }

    /// `REQ_READ_CROSS` or `REQ_CROSS_CAP`.
    #[doc(alias = "virtio_rtc_req_read_cross")]
    #[repr(C, align(2))]
    pub struct ReqCross: size 16, align 2 {
        /// The message type.
        0 => head: Head,
        /// A [`ClockId`].
        8 => clock_id: Le16,
        /// A [`Counter`].
        10 => hw_counter: u8,
        /// Zero.
        11 => reserved: [u8; 5],
    }

    /// Sets an alarm's time, and enables or disables it.
    #[repr(C, align(8))]
    pub struct ReqSetAlarm: size 24, align 8 {
        /// The message type.
        0 => head: Head,
        /// The clock reading at which the alarm expires.
        8 => alarm_time: Le64,
        /// A [`ClockId`].
        16 => clock_id: Le16,
        /// [`FLAG_ALARM_ENABLED`], or 0.
        18 => flags: u8,
        /// Zero.
        19 => reserved: [u8; 5],
    }

    /// Enables or disables an alarm, and keeps its time.
    #[repr(C, align(2))]
    pub struct ReqSetAlarmEnabled: size 16, align 2 {
        /// The message type.
        0 => head: Head,
        /// A [`ClockId`].
        8 => clock_id: Le16,
        /// [`FLAG_ALARM_ENABLED`], or 0.
        10 => flags: u8,
        /// Zero.
        11 => reserved: [u8; 5],
    }

    /// The start of every response. The rest is valid only with [`S_OK`](Self::S_OK).
    #[repr(C)]
    pub struct RespHead: size 8, align 1 {
        /// One of this type's constants.
        0 => status: u8,
        /// Zero.
        1 => reserved: [u8; 7],
    }

    /// The response to `REQ_CFG`.
    #[repr(C, align(2))]
    pub struct RespCfg: size 16, align 2 {
        /// The status.
        0 => head: RespHead,
        /// The number of clocks.
        8 => num_clocks: Le16,
        /// Zero.
        10 => reserved: [u8; 6],
    }

    /// The response to `REQ_CLOCK_CAP`.
    #[repr(C)]
    pub struct RespClockCap: size 16, align 1 {
        /// The status.
        0 => head: RespHead,
        /// A [`ClockType`].
        8 => type_: u8,
        /// A [`Smearing`].
        9 => leap_second_smearing: u8,
        /// [`FLAG_ALARM_CAP`], which is valid only with [`ALARM`].
        10 => flags: u8,
        /// Zero.
        11 => reserved: [u8; 5],
    }

    /// The response to `REQ_CROSS_CAP`.
    #[repr(C)]
    pub struct RespCrossCap: size 16, align 1 {
        /// The status.
        0 => head: RespHead,
        /// [`FLAG_CROSS_CAP`], or 0.
        8 => flags: u8,
        /// Zero.
        9 => reserved: [u8; 7],
    }

    /// The response to `REQ_READ`.
    #[repr(C, align(8))]
    pub struct RespRead: size 16, align 8 {
        /// The status.
        0 => head: RespHead,
        /// The time since the clock's epoch.
        8 => clock_reading: Le64,
    }

    /// The response to `REQ_READ_CROSS`.
    #[repr(C, align(8))]
    pub struct RespReadCross: size 24, align 8 {
        /// The status.
        0 => head: RespHead,
        /// The time since the clock's epoch.
        8 => clock_reading: Le64,
        /// The counter's value at that time.
        16 => counter_cycles: Le64,
    }

    /// The response to `REQ_READ_ALARM`.
    #[repr(C, align(8))]
    pub struct RespReadAlarm: size 24, align 8 {
        /// The status.
        0 => head: RespHead,
        /// The clock reading at which the alarm expires.
        8 => alarm_time: Le64,
        /// [`FLAG_ALARM_ENABLED`], or 0.
        16 => flags: u8,
        /// Zero.
        17 => reserved: [u8; 7],
    }
}

impl Head {
    /// Reads a clock.
    pub const REQ_READ: u16 = 0x0001;
    /// Reads a clock and a hardware counter together.
    pub const REQ_READ_CROSS: u16 = 0x0002;
    /// Reads the number of clocks.
    pub const REQ_CFG: u16 = 0x1000;
    /// Reads a clock's capabilities.
    pub const REQ_CLOCK_CAP: u16 = 0x1001;
    /// Reads whether a clock supports cross-timestamps with a counter.
    pub const REQ_CROSS_CAP: u16 = 0x1002;
    /// Reads an alarm.
    pub const REQ_READ_ALARM: u16 = 0x1003;
    /// Sets an alarm.
    pub const REQ_SET_ALARM: u16 = 0x1004;
    /// Enables or disables an alarm.
    pub const REQ_SET_ALARM_ENABLED: u16 = 0x1005;
    /// An alarm has expired.
    pub const NOTIF_ALARM: u16 = 0x2000;

    /// The head of a message of this type.
    pub const fn new(msg_type: u16) -> Self {
        Self { msg_type: Le16::new(msg_type), reserved: [0; 6] }
    }
}

impl ClockMessage {
    /// A message of this type about `clock`.
    pub const fn new(msg_type: u16, clock: ClockId) -> Self {
        Self { head: Head::new(msg_type), clock_id: Le16::new(clock.0), reserved: [0; 6] }
    }
}

impl RespHead {
    /// The request succeeded.
    pub const S_OK: u8 = 0;
    /// The device does not support the message type or the counter.
    pub const S_EOPNOTSUPP: u8 = 2;
    /// The device has no such clock.
    pub const S_ENODEV: u8 = 3;
    /// The request is invalid, or its buffers are too short.
    pub const S_EINVAL: u8 = 4;
    /// The device failed.
    pub const S_EIO: u8 = 5;
}
