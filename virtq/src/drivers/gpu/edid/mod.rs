//! The modes in a monitor's Extended Display Identification Data (VESA E-EDID 1.4).

mod tables;

use core::{fmt, iter};

use self::tables::{ESTABLISHED, ESTABLISHED_3, Entry, VIDEO_CODES};
use crate::GpuError;
use crate::wire::gpu::Size;

type Block = [u8; 128];
type Descriptor = [u8; 18];

const MAGIC: &[u8] = b"\0\xff\xff\xff\xff\xff\xff\0";

/// The tags of extension blocks.
const CTA: u8 = 0x02;
const DISPLAY_ID: u8 = 0x70;

/// A resolution and a refresh rate. It prints as `1920x1080@60`, or `1920x1080i@60` if it is interlaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    /// The size of a frame.
    pub size: Size,
    /// The number of frames in a second, or of fields if it is interlaced, to the nearest integer.
    pub refresh_hz: u32,
    /// Whether a frame is sent as two fields.
    pub is_interlaced: bool,
}

impl Mode {
    fn from_entry(&(width, height, refresh_hz, is_interlaced): &Entry) -> Self {
        Self {
            size: Size::new(width.into(), height.into()),
            refresh_hz: refresh_hz.into(),
            is_interlaced,
        }
    }

    /// Each axis is its active length and its blanking interval. `None` if the mode is empty.
    fn from_timing(clock_hz: u64, horizontal: [u32; 2], vertical: [u32; 2]) -> Option<Self> {
        let [columns, rows] =
            [horizontal, vertical].map(|[active, blank]| u64::from(active + blank));
        let refresh_hz =
            (clock_hz + columns * rows / 2).checked_div(columns * rows)?.try_into().ok()?;
        let size = Size::new(horizontal[0], vertical[0]);
        (size.width != 0 && size.height != 0).then_some(Self {
            size,
            refresh_hz,
            is_interlaced: false,
        })
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size: Size { width, height }, refresh_hz, is_interlaced } = *self;
        write!(f, "{width}x{height}{}@{refresh_hz}", if is_interlaced { "i" } else { "" })
    }
}

/// A monitor's EDID, with a valid header and checksums. [`Gpu::edid`](super::Gpu::edid) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edid<'a> {
    /// The base block and its extensions.
    blocks: &'a [Block],
    base: &'a Block,
}

impl<'a> Edid<'a> {
    /// Checks the blocks at the start of `bytes`, and ignores the rest.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, GpuError> {
        let (blocks, too_short) = (bytes.as_chunks().0, GpuError::EdidLength(bytes.len() as u32));
        let base: &Block = blocks.first().ok_or(too_short)?;
        if !base.starts_with(MAGIC) || base[18] != 1 {
            return Err(GpuError::EdidHeader);
        }
        let blocks = blocks.get(..=base[126].into()).ok_or(too_short)?;
        let sum = |block: &Block| block.iter().fold(0_u8, |sum, &byte| sum.wrapping_add(byte));
        match blocks.iter().position(|block| sum(block) != 0) {
            Some(index) => Err(GpuError::EdidChecksum(index as u8)),
            None => Ok(Self { blocks, base }),
        }
    }

    /// The base block and its extensions, for user space or another parser.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.blocks.as_flattened()
    }

    /// The first detailed timing, or else the DisplayID timing that is marked as preferred. QEMU uses
    /// DisplayID for a mode that is too large for the base block, such as 3840x2160.
    #[doc(alias = "edid_preferred_resolution")]
    pub fn preferred_mode(&self) -> Option<Mode> {
        let first = self.base[54..].first_chunk().and_then(decode_detailed);
        first.or_else(|| {
            self.display_id_timings().find_map(|(mode, is_preferred)| is_preferred.then_some(mode))
        })
    }

    /// Every mode, the preferred one included: detailed, established and standard timings, CTA-861 video codes,
    /// and DisplayID timings of types I and VII. A mode that the EDID lists twice occurs twice. An entry that is
    /// undefined, or extends past its block, is skipped.
    #[doc(alias = "edid_supported_resolutions")]
    pub fn modes(&self) -> impl Iterator<Item = Mode> + use<'a> {
        let (base, this) = (self.base, *self);
        // Two tags of display descriptor hold further timings.
        let get_payloads = move |tag| {
            this.descriptors()
                .filter_map(move |descriptor| descriptor.strip_prefix(&[0, 0, 0, tag, 0]))
        };
        let established = iter::once((ESTABLISHED, &base[35..38]))
            .chain(
                get_payloads(0xf7).filter_map(|payload| Some((ESTABLISHED_3, payload.get(1..)?))),
            )
            .flat_map(|(table, bitmap)| {
                let is_set =
                    |bit: usize| bitmap.get(bit / 8).is_some_and(|byte| byte << (bit % 8) >= 0x80);
                table
                    .iter()
                    .enumerate()
                    .filter_map(move |(bit, entry)| is_set(bit).then_some(entry))
            });
        let standard = iter::once(&base[38..54])
            .chain(get_payloads(0xfa))
            .flat_map(|bytes| bytes.as_chunks().0);
        (self.descriptors().filter_map(decode_detailed))
            .chain(self.display_id_timings().map(|(mode, _)| mode))
            .chain(standard.filter_map(move |&code| decode_standard(code, base[19])))
            .chain(established.chain(self.video_codes()).map(Mode::from_entry))
    }

    fn extensions(self, tag: u8) -> impl Iterator<Item = &'a Block> {
        // The base block starts with 0.
        self.blocks.iter().filter(move |block| block[0] == tag)
    }

    /// The descriptors of the base block and of CTA extensions.
    fn descriptors(self) -> impl Iterator<Item = &'a Descriptor> {
        let areas = self
            .extensions(CTA)
            .filter(|block| block[2] >= 4)
            .filter_map(|block| block.get(block[2].into()..127));
        iter::once(&self.base[54..126]).chain(areas).flat_map(|bytes| bytes.as_chunks().0)
    }

    /// The entries in the video data blocks of CTA extensions.
    fn video_codes(self) -> impl Iterator<Item = &'static Entry> {
        const VIDEO: u8 = 2;
        let collections = self.extensions(CTA).filter(|block| block[1] >= 3);
        let collections = collections.filter_map(|block| block[..127].get(4..block[2].into()));
        let data_blocks =
            collections.flat_map(|bytes| split_data_blocks(bytes, |[header]| header & 0x1f));
        let codes =
            data_blocks.filter(|([header], _)| header >> 5 == VIDEO).flat_map(|(_, codes)| codes);
        codes.filter_map(|&code| {
            let index = match code {
                // Codes 1 to 64 have a flag for a native mode.
                1..=127 | 129..=192 => (code & 0x7f) - 1,
                193.. => code - (193 - 127),
                _ => return None,
            };
            VIDEO_CODES.get(usize::from(index))
        })
    }

    /// The detailed timings of DisplayID extensions, and whether each is preferred.
    fn display_id_timings(self) -> impl Iterator<Item = (Mode, bool)> {
        let sections =
            self.extensions(DISPLAY_ID).filter_map(|block| block[5..126].get(..block[2].into()));
        let data_blocks = sections.flat_map(|bytes| split_data_blocks(bytes, |[_, _, len]| len));
        data_blocks.flat_map(|([tag, ..], payload)| {
            payload.as_chunks().0.iter().filter_map(move |timing| decode_display_id(tag, timing))
        })
    }
}

/// Splits `bytes` into headers and payloads. `get_len` returns the length of a header's payload.
fn split_data_blocks<const N: usize>(
    mut bytes: &[u8],
    get_len: impl Fn([u8; N]) -> u8,
) -> impl Iterator<Item = ([u8; N], &[u8])> {
    iter::from_fn(move || {
        let (&header, rest) = bytes.split_first_chunk()?;
        let payload;
        (payload, bytes) = rest.split_at_checked(get_len(header).into())?;
        Some((header, payload))
    })
}

fn decode_detailed(descriptor: &Descriptor) -> Option<Mode> {
    let [clock_low, clock_high, h0, h1, h2, v0, v1, v2, .., flags] = descriptor.map(u32::from);
    let clock = Some(clock_high << 8 | clock_low).filter(|&clock| clock != 0)?;
    // The third byte of an axis has the high 4 bits of the other two.
    let decode_axis =
        |active, blank, high: u32| [high >> 4 << 8 | active, (high & 0xf) << 8 | blank];
    let mode = Mode::from_timing(
        u64::from(clock) * 10_000,
        decode_axis(h0, h1, h2),
        decode_axis(v0, v1, v2),
    )?;
    // An interlaced timing describes one field.
    let is_interlaced = flags & 0x80 != 0;
    let size = Size::new(mode.size.width, mode.size.height << u32::from(is_interlaced));
    Some(Mode { size, is_interlaced, ..mode })
}

fn decode_standard(code: [u8; 2], revision: u8) -> Option<Mode> {
    // Linux also takes two spaces for an unused entry.
    if matches!(code, [0 | 1, _] | [b' ', b' ']) {
        return None;
    }
    let width = (u32::from(code[0]) + 31) * 8;
    let height = match code[1] >> 6 {
        0 if revision < 3 => width,
        0 => width * 10 / 16,
        1 => width * 3 / 4,
        2 => width * 4 / 5,
        _ => width * 9 / 16,
    };
    Some(Mode {
        size: Size::new(width, height),
        refresh_hz: u32::from(code[1] & 0x3f) + 60,
        is_interlaced: false,
    })
}

/// Returns the mode and whether it is preferred, if `tag` is that of type I or type VII timings.
fn decode_display_id(tag: u8, timing: &[u8; 20]) -> Option<(Mode, bool)> {
    let clock_unit_hz = match tag {
        0x03 => 10_000,
        0x22 => 1000,
        _ => return None,
    };
    // Each value is stored less 1.
    let [c0, c1, c2, flags, h0, h1, h2, h3, _, _, _, _, v0, v1, v2, v3, ..] = *timing;
    let [horizontal, vertical] = [[[h0, h1], [h2, h3]], [[v0, v1], [v2, v3]]]
        .map(|axis| axis.map(|bytes| u32::from(u16::from_le_bytes(bytes)) + 1));
    let is_interlaced = flags & 0x10 != 0;
    let clock_hz = u64::from(u32::from_le_bytes([c0, c1, c2, 0]) + 1) * clock_unit_hz;
    // An interlaced timing describes a frame, which is two fields.
    let mode = Mode::from_timing(clock_hz << u32::from(is_interlaced), horizontal, vertical)?;
    Some((Mode { is_interlaced, ..mode }, flags & 0x80 != 0))
}
