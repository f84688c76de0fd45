//! Validation of a queue's areas, and translation of device addresses for that queue.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::NonNull;

use virtq::mem::{Entry, MemoryAccess, PackedRing, SplitRing, Table};
use virtq::wire::{ByteOrder, DeviceAddress, Features, QueueAreas, QueueSize, RingFormat};

use crate::memory::{GuestMemory, Window};
use crate::rules::violations;
use crate::{Violation, rules};

/// Indices into [`TranslationCache::areas`].
pub(super) const DESCRIPTOR_AREA: usize = 0;
pub(super) const DEVICE_AREA: usize = 2;

/// Guest memory as one queue uses it. It keeps the memory alive for its [`RingView`].
#[derive(Debug)]
pub(crate) struct TranslationCache {
    pub(crate) memory: GuestMemory,
    /// The descriptor, driver and device areas.
    pub(crate) areas: [Range<u64>; 3],
    /// Guest memory without the ring's areas, so that one range check both translates a buffer and
    /// keeps it off the ring.
    buffer_windows: Vec<Window>,
    /// The windows that held the last buffer and the last table.
    last_buffer_window: Cell<Window>,
    last_table_window: Cell<Window>,
    pub(super) size: QueueSize,
    pub(super) features: Features,
}

pub(crate) enum RingView<D> {
    Split(SplitRing<D>),
    Packed(PackedRing<D>),
}

impl TranslationCache {
    /// Validates a queue's areas. The view must not outlive the cache.
    pub(crate) fn new<D: MemoryAccess>(
        memory: GuestMemory,
        setup: &QueueAreas,
        features: Features,
    ) -> Result<(Self, RingView<D>), Violation> {
        let (format, size) = (RingFormat::from_features(features), setup.size);
        if format.round_down_size(size) != size {
            return Err(violations::invalid_split_size(size));
        }
        let starts = [setup.descriptors, setup.driver, setup.device];
        let (lens, alignments) = (format.area_lens(size), format.area_alignments());
        let mut hosts = [NonNull::dangling(); 3];
        for (area, host) in hosts.iter_mut().enumerate() {
            let (start, len, align) = (starts[area], lens[area], alignments[area]);
            *host = memory
                .host_pointer(start, len)
                .ok_or_else(|| violations::area_outside(&memory, area, start, len))?;
            if !start.get().is_multiple_of(align as u64) {
                return Err(violations::area_misaligned(format, area, starts, align));
            } else if !host.addr().get().is_multiple_of(align) {
                return Err(host_misaligned(start, align));
            }
        }
        let areas = [0, 1, 2].map(|area| starts[area].get()..starts[area].offset(lens[area]).get());
        if let Some(&(a, b)) =
            [(0, 1), (0, 2), (1, 2)].iter().find(|&&(a, b)| ranges_overlap(&areas[a], &areas[b]))
        {
            return Err(violations::areas_overlap(&areas, a, b));
        }

        let mut buffer_windows = memory.windows().to_vec();
        for area in &areas {
            let cut_out_area = |window: &Window| {
                [window.clipped(0..area.start), window.clipped(area.end..u64::MAX)]
            };
            buffer_windows = buffer_windows.iter().flat_map(cut_out_area).flatten().collect();
        }
        buffer_windows.sort_unstable_by_key(|window| std::cmp::Reverse(window.len()));
        // SAFETY: each area has its length and alignment, in memory that the cache keeps alive.
        let view = unsafe {
            match format {
                RingFormat::Split => RingView::Split(SplitRing::new(hosts, size, features)),
                RingFormat::Packed => RingView::Packed(PackedRing::new(hosts, size, features)),
            }
        };
        let (last_buffer_window, last_table_window) =
            (Cell::new(Window::EMPTY), Cell::new(Window::EMPTY));
        Ok((
            Self {
                memory,
                areas,
                buffer_windows,
                last_buffer_window,
                last_table_window,
                size,
                features,
            },
            view,
        ))
    }

    /// The maximum number of segments in one buffer, which may cross adjacent regions.
    pub(super) fn max_segments_per_buffer(&self) -> usize {
        let adjacent_runs = self.memory.windows().chunk_by(|a, b| a.range().end == b.range().start);
        adjacent_runs.map(<[Window]>::len).max().unwrap_or(1)
    }

    /// Translates a buffer that lies in the same window as the last one.
    #[inline(always)]
    pub(super) fn translate_cached(&self, address: DeviceAddress, len: u32) -> Option<NonNull<u8>> {
        self.last_buffer_window.get().translate(address, len as usize)
    }

    /// Translates a buffer that is contiguous and outside the ring, and caches its window.
    #[inline]
    pub(super) fn translate_buffer(&self, address: DeviceAddress, len: u32) -> Option<NonNull<u8>> {
        self.search_windows(&self.last_buffer_window, address, len)
    }

    /// Marks `len` bytes at `offset` within one of the [`areas`](Self::areas) in the dirty bitmap.
    pub(super) fn mark_area_dirty(&self, area: usize, offset: usize, len: usize) {
        self.memory
            .mark_range_dirty(DeviceAddress::new(self.areas[area].start).offset(offset), len);
    }

    /// Marks `count` entries from index `first`, in the ring of `E` at `offset` within `area`.
    pub(super) fn mark_entries_dirty<E>(
        &self,
        area: usize,
        offset: usize,
        first: usize,
        count: usize,
    ) {
        let count = count.min(self.size.entries());
        let count_before_wrap = count.min(self.size.entries() - first);
        let entry_len = size_of::<E>();
        self.mark_area_dirty(area, offset + first * entry_len, count_before_wrap * entry_len);
        self.mark_area_dirty(area, offset, (count - count_before_wrap) * entry_len);
    }

    #[inline]
    fn search_windows(
        &self,
        last_window: &Cell<Window>,
        address: DeviceAddress,
        len: u32,
    ) -> Option<NonNull<u8>> {
        self.buffer_windows.iter().find_map(|window| {
            window.translate(address, len as usize).inspect(|_| last_window.set(*window))
        })
    }

    /// Opens an indirect table of `len` bytes, a multiple of 16. It may be unaligned or cross regions.
    #[inline(always)]
    pub(crate) fn table<D: MemoryAccess>(
        &self,
        address: DeviceAddress,
        len: u32,
    ) -> Option<Indirect<'_, D>> {
        let entries = len as usize / 16;
        let host = self.last_table_window.get().translate(address, len as usize).or_else(|| {
            std::hint::cold_path();
            self.search_windows(&self.last_table_window, address, len)
        });
        let aligned = host.filter(|host| host.addr().get().is_multiple_of(8));
        // SAFETY: the table is aligned, and in memory that this borrow of the cache keeps alive.
        let direct = aligned.map(|host| unsafe {
            Table::new(host, entries, ByteOrder::from_features(self.features))
        });
        if direct.is_none() {
            std::hint::cold_path();
            self.memory.split_range(address, len as usize).ok().map(drop)?;
        }
        Some(Indirect { cache: self, direct, address, entries })
    }
}

/// The ring is valid, but its region's guest and host addresses are aligned differently.
#[cold]
fn host_misaligned(start: DeviceAddress, align: usize) -> Violation {
    let fact =
        format!("the area at {start} is aligned to {align} in the guest, but not on the host");
    Violation::new(rules::QUEUE_MEMORY, fact)
        .with_hint("the driver is not at fault: start each region of memory on a page boundary")
}

pub(crate) fn ranges_overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// An indirect table that lies in guest memory.
pub(crate) struct Indirect<'a, D> {
    cache: &'a TranslationCache,
    /// The table, unless it is unaligned or crosses regions.
    pub(crate) direct: Option<Table<D>>,
    address: DeviceAddress,
    pub(super) entries: usize,
}

impl<D: MemoryAccess> Indirect<'_, D> {
    #[inline(always)]
    pub(crate) fn get<E: Entry>(&self, index: usize) -> Option<E> {
        match self.direct {
            Some(table) => table.get(index),
            None if index < self.entries => {
                copy_entry::<D, E>(self.cache, self.address.offset(index * 16))
            }
            None => None,
        }
    }
}

#[cold]
#[inline(never)]
fn copy_entry<D: MemoryAccess, E: Entry>(
    cache: &TranslationCache,
    address: DeviceAddress,
) -> Option<E> {
    let mut entry = E::new_zeroed();
    cache.memory.read_with_access::<D>(address, entry.as_mut_bytes()).ok()?;
    Some(ByteOrder::from_features(cache.features).convert(entry))
}
