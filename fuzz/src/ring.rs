//! The reference: both ring formats, byte by byte, from §2.7 and §2.8.
//!
//! It shares no code with either half under test. A position counts entries from the start, and
//! never wraps.

use std::ops::Range;

use virtq::Features;
use virtq::wire::QueueAreas;
use virtq_emu::fuzz::FuzzInput;

use crate::ram::Ram;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
const AVAIL: u16 = 1 << 7;
const USED: u16 = 1 << 15;

/// The emulator serves tables of up to this many entries, however small the queue.
pub const MAX_TABLE_LEN: u32 = 1024;

/// The side that writes an area.
#[derive(Clone, Copy)]
pub enum Side {
    Driver = 1,
    Device = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
    pub writable: bool,
}

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    /// `next` if split, and `id` if packed.
    pub link: u16,
}

/// A request, as the driver offered it.
#[derive(Default)]
pub struct Chain {
    pub id: u16,
    /// How far it advances a position.
    pub span: u32,
    /// A bit for each ring entry that it takes, modulo 64.
    pub entries: u64,
    pub buffers: Vec<Buffer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainState {
    Empty,
    Valid,
    Invalid,
    /// Its table overlaps the ring, so its contents depend on when the device reads it.
    Aliased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Used {
    pub id: u32,
    pub len: u32,
}

pub struct Ring<'a> {
    pub ram: &'a Ram,
    pub features: Features,
    pub size: u32,
    pub packed: bool,
    pub in_order: bool,
    /// The descriptor, driver and device areas.
    pub areas: [Range<u64>; 3],
    /// Whether words in memory are in the reverse of the CPU's order.
    swapped: bool,
}

macro_rules! word {
    ($get:ident, $put:ident, $integer:ty) => {
        pub fn $get(&self, address: u64) -> $integer {
            let value = <$integer>::from_ne_bytes(self.ram.read(address));
            if cfg!(target_endian = "big") && self.swapped { value.swap_bytes() } else { value }
        }

        pub fn $put(&self, address: u64, value: $integer) {
            let swapped = cfg!(target_endian = "big") && self.swapped;
            self.ram.write(address, if swapped { value.swap_bytes() } else { value }.to_ne_bytes());
        }
    };
}

impl<'a> Ring<'a> {
    pub fn new(ram: &'a Ram, areas: &QueueAreas, features: Features) -> Self {
        let (packed, size) =
            (features.contains(Features::RING_PACKED), u64::from(areas.size.get()));
        let (driver, device) = if packed { (4, 4) } else { (6 + 2 * size, 6 + 8 * size) };
        let areas =
            [(areas.descriptors, 16 * size), (areas.driver, driver), (areas.device, device)];
        Self {
            ram,
            features,
            size: size as u32,
            packed,
            in_order: features.contains(Features::IN_ORDER),
            areas: areas.map(|(start, len)| start.get()..start.get().saturating_add(len)),
            swapped: features.contains(Features::VERSION_1),
        }
    }

    word!(read_u16, write_u16, u16);
    word!(read_u32, write_u32, u32);
    word!(read_u64, write_u64, u64);

    /// Whether the set-up is legal, and no area crosses from one of the host's mappings to another.
    pub fn is_usable(&self) -> bool {
        let is_mapped = |area: &Range<u64>| self.ram.host_range(area.start, area.end - area.start);
        self.is_legal() && self.areas.iter().all(|area| is_mapped(area).is_some())
    }

    /// Whether the standard allows the size, and the areas' addresses.
    pub fn is_legal(&self) -> bool {
        let [a, b, c] = &self.areas;
        let alignments = [16, if self.packed { 4 } else { 2 }, 4];
        let is_in_bounds = self.areas.iter().zip(alignments).all(|(area, align)| {
            area.start % align == 0 && self.ram.start <= area.start && area.end <= self.ram.end
        });
        (self.packed || self.size.is_power_of_two())
            && is_in_bounds
            && !(overlap(a, b) || overlap(a, c) || overlap(b, c))
    }

    pub fn overlaps_areas(&self, address: u64, len: u32) -> bool {
        self.areas.iter().any(|area| overlap(area, &(address..address + u64::from(len))))
    }

    /// The address of the ring's descriptor at `position`.
    pub fn descriptor_address(&self, position: u32) -> u64 {
        self.areas[0].start + 16 * u64::from(position % self.size)
    }

    pub fn read_descriptor(&self, address: u64) -> Descriptor {
        let tail = self.read_u32(address + 12);
        let is_little_endian = cfg!(target_endian = "little") || self.swapped;
        let (low, high) = (tail as u16, (tail >> 16) as u16);
        let (flags, link) = if is_little_endian != self.packed { (low, high) } else { (high, low) };
        Descriptor { address: self.read_u64(address), len: self.read_u32(address + 8), flags, link }
    }

    pub fn write_descriptor(&self, address: u64, descriptor: Descriptor) {
        let Descriptor { flags, link, .. } = descriptor;
        self.write_u64(address, descriptor.address);
        self.write_u32(address + 8, descriptor.len);
        self.write_u16(address + 12, if self.packed { link } else { flags });
        self.write_u16(address + 14, if self.packed { flags } else { link });
    }

    /// A packed ring's wrap counter.
    fn wrap_counter(&self, position: u32) -> bool {
        (position / self.size).is_multiple_of(2)
    }

    pub fn available_flags(&self, position: u32) -> u16 {
        if self.wrap_counter(position) { AVAIL } else { USED }
    }

    fn used_flags(&self, position: u32) -> u16 {
        if self.wrap_counter(position) { AVAIL | USED } else { 0 }
    }

    fn area(&self, side: Side) -> u64 {
        self.areas[side as usize].start
    }

    /// A split ring's index.
    pub fn index(&self, side: Side) -> u16 {
        self.read_u16(self.area(side) + 2)
    }

    pub fn set_index(&self, side: Side, index: u16) {
        self.write_u16(self.area(side) + 2, index);
    }

    /// The address of an entry of a split ring's available ring.
    pub fn avail_entry_address(&self, position: u32) -> u64 {
        self.area(Side::Driver) + 4 + 2 * u64::from(position % self.size)
    }

    fn used_entry_address(&self, position: u32) -> u64 {
        self.area(Side::Device) + 4 + 8 * u64::from(position % self.size)
    }

    /// Reads the used entry at `position`. For a split ring the caller checks the index.
    pub fn read_used(&self, position: u32) -> Option<Used> {
        if self.packed {
            let Descriptor { len, flags, link, .. } =
                self.read_descriptor(self.descriptor_address(position));
            let used = Used { id: link.into(), len };
            return (flags & (AVAIL | USED) == self.used_flags(position)).then_some(used);
        }
        let address = self.used_entry_address(position);
        Some(Used { id: self.read_u32(address), len: self.read_u32(address + 4) })
    }

    /// Writes a used entry that stands for `span` positions, and publishes it.
    pub fn complete(&self, position: u32, span: u32, Used { id, len }: Used) {
        if self.packed {
            let flags = self.used_flags(position) | WRITE;
            self.write_descriptor(
                self.descriptor_address(position),
                Descriptor { address: 0, len, flags, link: id as u16 },
            );
        } else {
            self.write_u32(self.used_entry_address(position), id);
            self.write_u32(self.used_entry_address(position) + 4, len);
            self.set_index(Side::Device, (position + span) as u16);
        }
    }

    /// Reads the chain at `position`, which may take `free_count` packed entries. For a split ring the
    /// caller checks the index.
    pub fn read_chain(&self, position: u32, free_count: u32, chain: &mut Chain) -> ChainState {
        chain.buffers.clear();
        (chain.span, chain.entries) = (1, 0);
        let walk = if self.packed {
            self.walk_packed(position, free_count, chain)
        } else {
            self.walk_split(position, chain)
        };
        if let Err(offer) = walk {
            return offer;
        }
        let total: u64 = chain.buffers.iter().map(|buffer| u64::from(buffer.len)).sum();
        let is_valid = total <= 1 << 32 && chain.buffers.is_sorted_by_key(|buffer| buffer.writable);
        if is_valid { ChainState::Valid } else { ChainState::Invalid }
    }

    fn walk_split(&self, position: u32, chain: &mut Chain) -> Result<(), ChainState> {
        chain.id = self.read_u16(self.avail_entry_address(position));
        let (mut table, mut entries, mut index) = (self.descriptor_address(0), self.size, chain.id);
        let (mut remaining, mut is_direct) = (self.size, true);
        loop {
            require(u32::from(index) < entries && remaining != 0)?;
            let descriptor = self.read_descriptor(table + 16 * u64::from(index));
            chain.entries |= u64::from(is_direct) << (index % 64);
            if descriptor.flags & INDIRECT != 0 {
                require(std::mem::take(&mut is_direct))?;
                (table, entries, index) = (descriptor.address, self.get_table_len(descriptor)?, 0);
                remaining = entries.min(MAX_TABLE_LEN);
                continue;
            }
            chain.buffers.push(descriptor.into());
            if descriptor.flags & NEXT == 0 {
                return Ok(());
            }
            (index, remaining) = (descriptor.link, remaining - 1);
        }
    }

    fn walk_packed(
        &self,
        first: u32,
        free_count: u32,
        chain: &mut Chain,
    ) -> Result<(), ChainState> {
        let mut position = first;
        loop {
            let descriptor = self.read_descriptor(self.descriptor_address(position));
            let flags = descriptor.flags & (AVAIL | USED);
            if position - first == free_count || flags != self.available_flags(position) {
                return Err(if position == first {
                    ChainState::Empty
                } else {
                    ChainState::Invalid
                });
            }
            chain.entries |= 1 << (position % self.size % 64);
            position += 1;
            (chain.id, chain.span) = (descriptor.link, position - first);
            if descriptor.flags & INDIRECT != 0 {
                require(chain.span == 1)?;
                let entries = self.get_table_len(descriptor)?;
                require(entries <= MAX_TABLE_LEN)?;
                let entry =
                    |index| self.read_descriptor(descriptor.address + 16 * u64::from(index));
                chain.buffers.extend((0..entries).map(entry).map(Buffer::from));
                return Ok(());
            }
            chain.buffers.push(descriptor.into());
            if descriptor.flags & NEXT == 0 {
                return Ok(());
            }
        }
    }

    /// The number of entries in the table that `pointer` points to.
    fn get_table_len(
        &self,
        Descriptor { address, len, flags, .. }: Descriptor,
    ) -> Result<u32, ChainState> {
        require(self.features.contains(Features::INDIRECT_DESC) && flags & NEXT == 0)?;
        require(len != 0 && len % 16 == 0 && self.ram.contains(address, len.into()))?;
        if self.overlaps_areas(address, len) { Err(ChainState::Aliased) } else { Ok(len / 16) }
    }

    /// The addresses of `side`'s notification suppression: a flags word, and an event position.
    fn event_words(&self, side: Side) -> (u64, u64) {
        let Range { start, end } = self.areas[side as usize];
        if self.packed { (start + 2, start) } else { (start, end - 2) }
    }

    /// Encodes a position as an event word or a kick does.
    pub fn encode_position(&self, position: u32) -> u16 {
        let wrap = u16::from(self.wrap_counter(position)) << 15;
        if self.packed { (position % self.size) as u16 | wrap } else { position as u16 }
    }

    /// Writes any notification suppression for `side`, valid or not.
    pub fn set_event(&self, side: Side, position: u32, input: &mut FuzzInput<'_>) {
        let (flags, event) = self.event_words(side);
        self.write_u16(flags, input.choose_index(4) as u16);
        self.write_u16(event, input.perturb(self.encode_position(position).into()) as u16);
    }

    /// Whether `side` must be notified of the entries in `added`. `None` means that either is allowed.
    pub fn needs_notification(&self, side: Side, added: Range<u32>) -> Option<bool> {
        let (flags, event) = self.event_words(side);
        let (flags, event) = (self.read_u16(flags), self.read_u16(event));
        let has_event = || added.clone().any(|position| self.encode_position(position) == event);
        match (self.packed, self.features.contains(Features::EVENT_IDX), flags) {
            _ if added.is_empty() => Some(false),
            (false, true, _) => Some(has_event()),
            (true, true, 2) if u32::from(event & 0x7fff) < self.size => Some(has_event()),
            (_, _, 0 | 1) => Some(flags == 0),
            _ => None,
        }
    }

    /// Changes one field of the descriptor at `address`.
    pub fn mutate_descriptor(&self, address: u64, input: &mut FuzzInput<'_>) {
        let mut descriptor = self.read_descriptor(address);
        match input.choose_index(8) {
            0 => descriptor.address = input.perturb(descriptor.address),
            1 => descriptor.address = input.perturb(self.ram.end - u64::from(descriptor.len)),
            2 => descriptor.address = self.ram.start + 8 * u64::from(input.read_u8()),
            3 => descriptor.len = input.perturb(descriptor.len.into()) as u32,
            4 => descriptor.link = input.perturb(descriptor.link.into()) as u16,
            5 => descriptor.link = input.choose_index(self.size as usize + 1) as u16,
            _ => {
                descriptor.flags ^=
                    input.choose(&[NEXT, WRITE, INDIRECT, AVAIL, USED, AVAIL | USED, 8])
            }
        }
        self.write_descriptor(address, descriptor);
    }
}

impl From<Descriptor> for Buffer {
    fn from(Descriptor { address, len, flags, .. }: Descriptor) -> Self {
        Self { address, len, writable: flags & WRITE != 0 }
    }
}

fn require(condition: bool) -> Result<(), ChainState> {
    if condition { Ok(()) } else { Err(ChainState::Invalid) }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The state of a split ring's index. A packed ring has none, and is always `Valid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexState {
    Valid,
    /// It has moved backwards, which its reader knows only if it saw the earlier value.
    MovedBack,
    /// It offers more than can be outstanding.
    Invalid,
}

/// How many entries an index can have published. Its reader may still use a cached value after the
/// writer has moved it backwards.
#[derive(Default)]
pub struct IndexTracker(u32);

impl IndexTracker {
    /// Reads `side`'s index, of which `position` entries are taken and `max_count` more can be
    /// outstanding.
    pub fn update(
        &mut self,
        ring: &Ring<'_>,
        side: Side,
        position: u32,
        max_count: u32,
    ) -> IndexState {
        if ring.packed {
            self.0 = max_count;
            return IndexState::Valid;
        }
        match ring.index(side).wrapping_sub(position as u16).into() {
            ready if ready > max_count => IndexState::Invalid,
            ready if ready < self.0 => IndexState::MovedBack,
            ready => {
                self.0 = ready;
                IndexState::Valid
            }
        }
    }

    pub fn available_count(&self) -> u32 {
        self.0
    }

    pub fn consume(&mut self) {
        self.0 = self.0.checked_sub(1).expect("an entry was taken that the index never offered");
    }
}
