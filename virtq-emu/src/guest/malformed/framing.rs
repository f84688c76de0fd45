//! The legal ways to cut one request into descriptors.

use strum::{Display, VariantArray};

use super::buffer::merge_buffers;
use super::case::{Layout, Request};

/// A way to cut a request into descriptors. A device must accept every one (virtio 1.4 §2.7.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Framing {
    /// One descriptor for each field, such as the header, the data and the status.
    Conventional,
    /// At most one readable and one writable descriptor.
    Merged,
    /// The header in two descriptors.
    SplitHeader,
    /// The longest field after the header in two descriptors.
    SplitPayload,
    /// Every descriptor in an indirect table.
    Indirect,
    /// The first descriptor in a split ring, and the others in an indirect table.
    IndirectTail,
}

impl Framing {
    /// Every framing, the most usual first.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    /// What it is, as a noun phrase.
    pub fn summary(self) -> &'static str {
        match self {
            Self::Conventional => "one descriptor for each field",
            Self::Merged => "adjacent fields in one descriptor",
            Self::SplitHeader => "a header in two descriptors",
            Self::SplitPayload => "a payload in two descriptors",
            Self::Indirect => "a chain in an indirect table",
            Self::IndirectTail => "a direct descriptor followed by an indirect table",
        }
    }

    /// Reframes `request`, if it has the fields for that. `choose_offset` selects a cut from an
    /// inclusive range, and a header's first descriptor keeps `min_header_len` bytes.
    pub(super) fn apply(
        self,
        request: &mut Request,
        min_header_len: u32,
        choose_offset: impl FnOnce(u16, u16) -> u16,
    ) {
        let buffers = &mut request.buffers;
        // A request that is one writable buffer has no header.
        let header_count = match &buffers[..] {
            [] => return,
            [only] if only.is_writable => 0,
            _ => 1,
        };
        let cut = match self {
            Self::Conventional => None,
            Self::Merged => return *buffers = merge_buffers(buffers),
            Self::SplitHeader => (header_count == 1).then_some((0, min_header_len)),
            Self::SplitPayload => {
                let longest = (header_count..buffers.len()).max_by_key(|&index| buffers[index].len);
                longest.map(|index| (index, 1))
            }
            Self::Indirect => return request.layout = Layout::Indirect,
            Self::IndirectTail if buffers.len() < 2 => None,
            Self::IndirectTail => return request.layout = Layout::IndirectTail,
        };
        if let Some((index, min_len)) = cut
            && let Ok(len) = u16::try_from(buffers[index].len)
            && min_len < len.into()
        {
            let parts = buffers[index].split_at(choose_offset(min_len as u16, len - 1).into());
            buffers.splice(index..=index, parts);
        }
    }
}
