//! Sample formats, frame rates and channel positions.

use crate::wire::codes::codes;

/// The frame rate of each rate code, in hertz.
pub const RATES_HZ: [u32; 16] = [
    5512, 8000, 11025, 16000, 22050, 32000, 44100, 48000, 64000, 88200, 96000, 176_400, 192_000,
    384_000, 12000, 24000,
];

codes! {
    u8, "Those that the standard defines have constants, and print by name.";

    /// The encoding of a sample, which is little-endian on every guest. `_3` means 3 bytes a sample.
    Format {
        IMA_ADPCM=0 MU_LAW=1 A_LAW=2 S8=3 U8=4 S16=5 U16=6 S18_3=7 U18_3=8 S20_3=9 U20_3=10 S24_3=11
        U24_3=12 S20=13 U20=14 S24=15 U24=16 S32=17 U32=18 FLOAT=19 FLOAT64=20 DSD_U8=21 DSD_U16=22
        DSD_U32=23 IEC958_SUBFRAME=24
    }

    /// The loudspeaker or microphone of a channel, as ALSA abbreviates it: `FL` is front left.
    ChannelPosition {
        NONE=0 NA=1 MONO=2 FL=3 FR=4 RL=5 RR=6 FC=7 LFE=8 SL=9 SR=10 RC=11 FLC=12 FRC=13 RLC=14
        RRC=15 FLW=16 FRW=17 FLH=18 FCH=19 FRH=20 TC=21 TFL=22 TFR=23 TFC=24 TRL=25 TRR=26 TRC=27
        TFLC=28 TFRC=29 TSL=30 TSR=31 LLFE=32 RLFE=33 BC=34 BLC=35 BRC=36
    }
}

impl Format {
    /// The number of bits that a sample occupies, or `None` for a format that has no constant.
    pub fn physical_bits(self) -> Option<u32> {
        Some(match self {
            Self::IMA_ADPCM => 4,
            Self::MU_LAW | Self::A_LAW | Self::S8 | Self::U8 | Self::DSD_U8 => 8,
            Self::S16 | Self::U16 | Self::DSD_U16 => 16,
            Self::S18_3 | Self::U18_3 | Self::S20_3 | Self::U20_3 | Self::S24_3 | Self::U24_3 => 24,
            Self::FLOAT64 => 64,
            _ if self <= Self::IEC958_SUBFRAME => 32,
            _ => return None,
        })
    }

    /// The length in bytes of a frame of `channels` samples, or of two frames if one ends inside a byte.
    pub fn frame_len(self, channels: u8) -> Option<u32> {
        let bits = self.physical_bits()? * u32::from(channels);
        Some(if bits.is_multiple_of(8) { bits / 8 } else { bits / 4 })
    }
}
