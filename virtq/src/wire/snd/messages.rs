//! The queues, codes and structs.

use crate::wire::{Le32, Le64, QueueIndex};

/// The queue of control requests.
pub const CONTROLQ: QueueIndex = QueueIndex(0);
/// The queue of notifications from the device.
pub const EVENTQ: QueueIndex = QueueIndex(1);
/// The queue of periods for all output streams.
pub const TXQ: QueueIndex = QueueIndex(2);
/// The queue of periods for all input streams.
pub const RXQ: QueueIndex = QueueIndex(3);

/// A [`QueryInfo`] for [`RawJackInfo`]s.
pub const R_JACK_INFO: u32 = 0x0001;
/// A [`JackRemap`].
pub const R_JACK_REMAP: u32 = 0x0002;
/// A [`QueryInfo`] for [`PcmInfo`]s.
pub const R_PCM_INFO: u32 = 0x0100;
/// A [`PcmSetParams`].
pub const R_PCM_SET_PARAMS: u32 = 0x0101;
/// Allocates a stream's resources, after which it accepts periods.
pub const R_PCM_PREPARE: u32 = 0x0102;
/// Completes a stream's pending periods, and frees its resources.
pub const R_PCM_RELEASE: u32 = 0x0103;
/// Starts a stream.
pub const R_PCM_START: u32 = 0x0104;
/// Stops a stream.
pub const R_PCM_STOP: u32 = 0x0105;
/// A [`QueryInfo`] for [`ChmapInfo`]s.
pub const R_CHMAP_INFO: u32 = 0x0200;

/// The request succeeded.
pub const S_OK: u32 = 0x8000;
/// The request is malformed, or has invalid parameters.
pub const S_BAD_MSG: u32 = 0x8001;
/// The request or its parameters are not supported.
pub const S_NOT_SUPP: u32 = 0x8002;
/// The request failed with an I/O error.
pub const S_IO_ERR: u32 = 0x8003;

/// The direction of playback.
pub const D_OUTPUT: u8 = 0;
/// The direction of capture.
pub const D_INPUT: u8 = 1;

/// The maximum number of channels in a channel map.
pub const CHMAP_MAX_SIZE: usize = 18;

crate::wire_struct! {
    /// The device's configuration.
    #[doc(alias = "virtio_snd_config")]
    #[repr(C, align(4))]
    pub struct Config: size 12, align 4 {
        /// The number of jacks.
        0 => jacks: Le32,
        /// The number of PCM streams.
        4 => streams: Le32,
        /// The number of channel maps.
        8 => chmaps: Le32,
    }

    /// A notification. It converts to and from an [`Event`](super::Event) losslessly.
    #[doc(alias = "virtio_snd_event")]
    #[repr(C, align(4))]
    pub struct RawEvent: size 8, align 4 {
        /// One of this struct's constants.
        0 => code: Le32,
        /// The id of the jack or the stream.
        4 => data: Le32,
    }

    /// A request for information. The response is a status, and then `count` items.
    #[doc(alias = "virtio_snd_query_info")]
    #[repr(C, align(4))]
    pub struct QueryInfo: size 16, align 4 {
        /// [`R_JACK_INFO`], [`R_PCM_INFO`] or [`R_CHMAP_INFO`].
        0 => code: Le32,
        /// The id of the first item.
        4 => start_id: Le32,
        /// The number of items.
        8 => count: Le32,
        /// The size of each item in bytes.
        12 => size: Le32,
    }

    /// The description of a jack.
    #[doc(alias = "virtio_snd_jack_info")]
    #[repr(C, align(4))]
    pub struct RawJackInfo: size 24, align 4 {
        /// The function group that it belongs to.
        0 => hda_fn_nid: Le32,
        /// [`F_REMAP`](Self::F_REMAP), or 0.
        4 => features: Le32,
        /// The HDA pin's default configuration.
        8 => hda_reg_defconf: Le32,
        /// The HDA pin's capabilities.
        12 => hda_reg_caps: Le32,
        /// 1 if something is plugged in, or 0.
        16 => connected: u8,
        /// Zero.
        17 => padding: [u8; 7],
    }

    /// A request to change a jack's association and sequence numbers.
    #[doc(alias = "virtio_snd_jack_remap")]
    #[repr(C, align(4))]
    pub struct JackRemap: size 16, align 4 {
        /// [`R_JACK_REMAP`].
        0 => code: Le32,
        /// The jack.
        4 => jack_id: Le32,
        /// The new association number.
        8 => association: Le32,
        /// The new sequence number.
        12 => sequence: Le32,
    }

    /// A request to prepare, start, stop or release a stream.
    #[doc(alias = "virtio_snd_pcm_hdr")]
    #[repr(C, align(4))]
    pub struct PcmHeader: size 8, align 4 {
        /// The type of request.
        0 => code: Le32,
        /// The stream.
        4 => stream_id: Le32,
    }

    /// The description of a stream.
    #[doc(alias = "virtio_snd_pcm_info")]
    #[repr(C, align(8))]
    pub struct PcmInfo: size 32, align 8 {
        /// The function group that it belongs to.
        0 => hda_fn_nid: Le32,
        /// The features that it offers: this struct's constants.
        4 => features: Le32,
        /// One bit for each supported [`Format`](super::Format).
        8 => formats: Le64,
        /// One bit for each supported index of [`RATES_HZ`](super::RATES_HZ).
        16 => rates: Le64,
        /// [`D_OUTPUT`] or [`D_INPUT`].
        24 => direction: u8,
        /// The minimum number of channels.
        25 => channels_min: u8,
        /// The maximum number of channels.
        26 => channels_max: u8,
        /// Zero.
        27 => padding: [u8; 5],
    }

    /// A request to set a stream's parameters.
    #[doc(alias = "virtio_snd_pcm_set_params")]
    #[repr(C, align(4))]
    pub struct PcmSetParams: size 24, align 4 {
        /// [`R_PCM_SET_PARAMS`], and the stream.
        0 => hdr: PcmHeader,
        /// The total length of the periods that the driver keeps in flight.
        8 => buffer_bytes: Le32,
        /// The length of a period, which divides `buffer_bytes`.
        12 => period_bytes: Le32,
        /// The selected [features](PcmInfo::features).
        16 => features: Le32,
        /// The number of channels.
        20 => channels: u8,
        /// A [`Format`](super::Format).
        21 => format: u8,
        /// An index of [`RATES_HZ`](super::RATES_HZ).
        22 => rate: u8,
        /// Zero.
        23 => padding: u8,
    }

    /// The end of an I/O message, which is a 32-bit stream id, frames, and this.
    #[doc(alias = "virtio_snd_pcm_status")]
    #[repr(C, align(4))]
    pub struct PcmStatus: size 8, align 4 {
        /// [`S_OK`], or an error.
        0 => status: Le32,
        /// The device's current latency.
        4 => latency_bytes: Le32,
    }

    /// The description of a channel map.
    #[doc(alias = "virtio_snd_chmap_info")]
    #[repr(C, align(4))]
    pub struct ChmapInfo: size 24, align 4 {
        /// The function group that it belongs to.
        0 => hda_fn_nid: Le32,
        /// [`D_OUTPUT`] or [`D_INPUT`].
        4 => direction: u8,
        /// The number of valid `positions`.
        5 => channels: u8,
        /// The [`ChannelPosition`](super::ChannelPosition) of each channel.
        6 => positions: [u8; CHMAP_MAX_SIZE],
    }
}

impl RawEvent {
    /// Something was plugged into a jack.
    pub const JACK_CONNECTED: u32 = 0x1000;
    /// A jack was unplugged.
    pub const JACK_DISCONNECTED: u32 = 0x1001;
    /// A period of a stream in shared memory has elapsed.
    pub const PCM_PERIOD_ELAPSED: u32 = 0x1100;
    /// An output stream had an underrun, or an input stream an overrun.
    pub const PCM_XRUN: u32 = 0x1101;
}

impl RawJackInfo {
    /// The jack accepts a [`JackRemap`].
    pub const F_REMAP: u32 = 1 << 0;
}

impl PcmInfo {
    /// The device polls the stream's queue, and needs no kick.
    pub const F_MSG_POLLING: u32 = 1 << 2;
    /// The device reports underruns and overruns.
    pub const F_EVT_XRUNS: u32 = 1 << 4;
}
