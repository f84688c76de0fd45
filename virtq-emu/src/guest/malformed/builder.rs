//! Writing a case's descriptors, valid or not, into an image of guest memory.
//!
//! The image holds the ring, then the indirect tables, then the buffers, so that a buffer with a
//! mutated length never covers a descriptor.

use std::ops::Range;

use virtq::wire::packed::Position;
use virtq::wire::{
    DescriptorFlags as Flags, DeviceAddress, Le16, Le32, Le64, QueueAreas, QueueSize, RingFormat,
    RingLayout, packed, split,
};
use zerocopy::IntoBytes;

use super::buffer::FILLER;
use super::case::{Case, Layout, Request};
use super::image::Image;
use super::limits::{
    GUARD_LEN, MAX_APPENDED_LEN, MAX_IMAGE_LEN, UNMAPPED_ADDRESS, get_table_space,
};
use super::mutation::{Address, Area, AreaMutation, Edit, Mutation};

/// The value of a `next` or an `id` that the device must ignore.
const IGNORED_LINK: u16 = u16::from_le_bytes([FILLER; 2]);

/// Bytes to write at an address.
pub(super) type Patch = (DeviceAddress, Vec<u8>);

/// A descriptor, and where it is stored.
#[derive(Clone, Copy)]
struct Slot {
    address: DeviceAddress,
    len: u32,
    flags: Flags,
    /// The address of the descriptor itself.
    location: DeviceAddress,
    /// Its index in the ring or the table that holds it, and the number of entries there.
    index: u16,
    entry_count: u16,
}

impl Slot {
    fn new(address: DeviceAddress, len: u32, flags: Flags) -> Self {
        Self { address, len, flags, location: address, index: 0, entry_count: 0 }
    }
}

/// A request that has been written to the image.
pub(super) struct Chain {
    /// One slot for each buffer, then any for tables. The last points to the outermost table.
    slots: Vec<Slot>,
    pub(super) id: u16,
}

pub(super) struct RingBuilder<'a> {
    case: &'a Case,
    pub(super) image: Image,
    pub(super) areas: QueueAreas,
    /// The available index, or the bits of the packed position, at which the ring starts.
    pub(super) start_index: u16,
    next_table: DeviceAddress,
    id_count: u16,
    /// The number of entries of the available ring, or of the packed ring, that have been written.
    entry_count: usize,
    /// The sum of every [`Mutation::AvailableIndex`] so far.
    index_error: u16,
}

pub(super) fn get_area_addresses(areas: &QueueAreas) -> [DeviceAddress; 3] {
    [areas.descriptors, areas.driver, areas.device]
}

impl<'a> RingBuilder<'a> {
    /// Writes the empty ring of a case that has been validated.
    pub(super) fn new(case: &'a Case, ram: (DeviceAddress, usize)) -> Self {
        let size = QueueSize::new(case.queue_size).expect("queue_size has been validated");
        let layout = RingLayout::modern(case.format, size);
        let mut builder = Self {
            case,
            image: Image { ram, bytes: vec![FILLER; layout.len] },
            areas: layout.to_areas(ram.0, size),
            start_index: case.start_index,
            next_table: ram.0,
            id_count: 0,
            entry_count: 0,
            index_error: 0,
        };
        case.area_mutations.iter().for_each(|&mutation| builder.move_area(mutation));
        builder.next_table = builder.allocate(case.requests().map(get_table_space).sum());
        builder.initialize_areas();
        builder
    }

    fn allocate(&mut self, len: usize) -> DeviceAddress {
        let offset = self.image.bytes.len().next_multiple_of(16);
        self.image.bytes.resize(offset + len + GUARD_LEN, FILLER);
        self.image.ram.0.offset(offset)
    }

    fn move_area(&mut self, mutation: AreaMutation) {
        let format = self.case.format;
        let (area, address) = match mutation {
            AreaMutation::Misaligned(area) => {
                // The area moves to unused memory, so that it overlaps no other.
                let offset = format.area_alignments()[area as usize] / 2;
                let len = format.area_lens(self.areas.size)[area as usize];
                (area, self.allocate(offset + len).offset(offset))
            }
            AreaMutation::PastEnd(area) => {
                (area, DeviceAddress::new(self.image.ram_end().get().next_multiple_of(16)))
            }
            AreaMutation::Unmapped(area) => (area, DeviceAddress::new(UNMAPPED_ADDRESS)),
            AreaMutation::DeviceOverDescriptor(index) => {
                (Area::Device, self.locate_descriptor(index % self.case.queue_size))
            }
        };
        match area {
            Area::Descriptors => self.areas.descriptors = address,
            Area::Driver => self.areas.driver = address,
            Area::Device => self.areas.device = address,
        }
    }

    /// Writes the areas as they are once `start_index` entries have been used.
    fn initialize_areas(&mut self) {
        let QueueAreas { size, descriptors, driver, device } = self.areas;
        let [descriptors_len, driver_len, device_len] = self.case.format.area_lens(size);
        // A zeroed descriptor is also the header of a read of sector 0.
        let unused = if self.case.template.allow_writes { 0 } else { FILLER };
        self.image.write(device, &vec![0; device_len]);
        self.image.write(driver, &vec![0; driver_len]);
        self.image.write(descriptors, &vec![unused; descriptors_len]);
        match self.case.format {
            RingFormat::Split => {
                let index = self.start_index.to_le_bytes();
                for (area, len) in [(driver, driver_len), (device, device_len)] {
                    self.image.write(area.offset(2), &index);
                    if self.case.event_idx {
                        self.image.write(area.offset(len - 2), &index);
                    }
                }
            }
            RingFormat::Packed => {
                self.start_index = self.get_position(0).bits();
                for count in 0..size.entries() {
                    let (address, bytes) = self.get_stale_flags(count);
                    self.image.write(address, &bytes);
                }
            }
        }
    }

    /// The position in a packed ring that is `count` entries after the start.
    fn get_position(&self, count: usize) -> Position {
        let size = self.areas.size;
        let total = (usize::from(self.case.start_index) + count) % (2 * size.entries());
        let first = total.min(size.entries());
        Position::START.advanced(first, size).advanced(total - first, size)
    }

    /// The flags that the packed entry `count` entries after the start has until it is available.
    fn get_stale_flags(&self, count: usize) -> Patch {
        let position = self.get_position(count);
        let address = self.locate_descriptor(position.offset() as u16).offset(14);
        (address, position.stale_flags().bits().to_le_bytes().into())
    }

    fn locate_descriptor(&self, index: u16) -> DeviceAddress {
        self.areas.descriptors.offset(16 * usize::from(index))
    }

    /// Writes a batch without making it available. Returns its chains, and the write that does.
    pub(super) fn add_batch(&mut self, batch: &[Request]) -> (Vec<Chain>, Patch) {
        let first_entry = self.entry_count;
        let chains = batch.iter().map(|request| self.add_request(request)).collect();
        if self.case.format == RingFormat::Split {
            let index = self.start_index.wrapping_add(self.entry_count as u16);
            let bytes = index.wrapping_add(self.index_error).to_le_bytes();
            return (chains, (self.areas.driver.offset(2), bytes.into()));
        }
        let (address, stale) = self.get_stale_flags(first_entry);
        let flags: Le16 = self.image.read_value(address).unwrap_or_default();
        self.image.write(address, &stale);
        (chains, (address, flags.as_bytes().into()))
    }

    fn add_request(&mut self, request: &Request) -> Chain {
        let mut slots = self.add_buffers(request);
        let count = slots.len();
        let mut add_table = |members: &[usize]| self.add_table(&mut slots, members);
        let select = |range: Range<usize>| Vec::from_iter(range);
        let members = match request.layout {
            Layout::Direct => select(0..count),
            Layout::Indirect => vec![add_table(&select(0..count))],
            Layout::IndirectTail => vec![0, add_table(&select(1..count))],
            Layout::IndirectHead => vec![add_table(&select(0..count - 1)), count - 1],
            Layout::Nested => {
                let inner = add_table(&select(1..count));
                vec![add_table(&[0, inner])]
            }
        };
        let id = self.get_id(self.id_count);
        match self.case.format {
            RingFormat::Split => self.add_split_chain(request, &mut slots, &members),
            RingFormat::Packed => {
                (0..request.count_copies())
                    .for_each(|_| self.add_packed_chain(id, &mut slots, &members));
                self.id_count += 1;
            }
        }
        let chain = Chain { slots, id };
        for &mutation in &request.mutations {
            if let Some((address, bytes)) = self.compute_patch(&self.image, &chain, mutation) {
                self.image.write(address, &bytes);
            }
        }
        chain
    }

    fn add_buffers(&mut self, request: &Request) -> Vec<Slot> {
        let to_flags = |is_writable| if is_writable { Flags::WRITE } else { Flags::empty() };
        let mut slots = Vec::new();
        for buffer in &request.buffers {
            let address = self.allocate(buffer.len as usize);
            self.image.write(address, &buffer.prefix);
            slots.push(Slot::new(address, buffer.len, to_flags(buffer.is_writable)));
        }
        for (count, len, is_writable) in request.iter_appended() {
            let (start, ram_len) = self.image.ram;
            let address = match len {
                ..=MAX_APPENDED_LEN => self.allocate(len as usize),
                _ => start.offset(ram_len.saturating_sub(len as usize).max(MAX_IMAGE_LEN)),
            };
            slots.resize(slots.len() + count, Slot::new(address, len, to_flags(is_writable)));
        }
        slots
    }

    /// Writes `members` of `slots` as a table. Appends the slot that points to it, and returns its index.
    fn add_table(&mut self, slots: &mut Vec<Slot>, members: &[usize]) -> usize {
        let (table, len) = (self.next_table, 16 * members.len());
        self.next_table = table.offset(len + GUARD_LEN);
        for (index, &member) in members.iter().enumerate() {
            let slot = &mut slots[member];
            slot.location = table.offset(16 * index);
            (slot.index, slot.entry_count) = (index as u16, members.len() as u16);
            match self.case.format {
                RingFormat::Split => {
                    self.write_split(slot, (index + 1 < members.len()).then_some(slot.index + 1));
                }
                RingFormat::Packed => self.write_packed(slot, IGNORED_LINK, Flags::empty()),
            }
        }
        slots.push(Slot::new(table, len as u32, Flags::INDIRECT));
        slots.len() - 1
    }

    /// The split descriptor index, or the packed buffer id, that follows `count` others.
    fn get_id(&self, count: u16) -> u16 {
        if self.case.descending_ids { self.case.queue_size - 1 - count } else { count }
    }

    fn add_split_chain(&mut self, request: &Request, slots: &mut [Slot], members: &[usize]) {
        let (size, mut head) = (self.case.queue_size, self.get_id(self.id_count));
        for (index, &member) in members.iter().enumerate() {
            let slot = &mut slots[member];
            (slot.index, slot.entry_count) = (self.get_id(self.id_count), size);
            slot.location = self.locate_descriptor(slot.index);
            self.id_count += 1;
            self.write_split(slot, (index + 1 < members.len()).then(|| self.get_id(self.id_count)));
        }
        for mutation in &request.mutations {
            match *mutation {
                Mutation::HeadOutOfRange(excess) => head = size.saturating_add(excess),
                Mutation::AvailableIndex(error) => {
                    self.index_error = self.index_error.wrapping_add_signed(error);
                }
                _ => {}
            }
        }
        for _ in 0..request.count_copies() {
            let entry = self.start_index.wrapping_add(self.entry_count as u16) % size;
            let address = self.areas.driver.offset(4 + 2 * usize::from(entry));
            self.image.write(address, &head.to_le_bytes());
            self.entry_count += 1;
        }
    }

    fn add_packed_chain(&mut self, id: u16, slots: &mut [Slot], members: &[usize]) {
        for (index, &member) in members.iter().enumerate() {
            let (slot, position) = (&mut slots[member], self.get_position(self.entry_count));
            let mut flags = position.avail_flags();
            flags.set(Flags::NEXT, index + 1 < members.len());
            slot.location = self.locate_descriptor(position.offset() as u16);
            self.write_packed(slot, id, flags);
            self.entry_count += 1;
        }
    }

    fn write_split(&mut self, slot: &Slot, next: Option<u16>) {
        let flags = if next.is_some() { slot.flags | Flags::NEXT } else { slot.flags };
        let descriptor = split::Descriptor {
            addr: Le64::new(slot.address.get()),
            len: Le32::new(slot.len),
            flags: Le16::new(flags.bits()),
            next: Le16::new(next.unwrap_or(IGNORED_LINK)),
        };
        self.image.write(slot.location, descriptor.as_bytes());
    }

    fn write_packed(&mut self, slot: &Slot, id: u16, ring_flags: Flags) {
        let descriptor = packed::Descriptor {
            addr: Le64::new(slot.address.get()),
            len: Le32::new(slot.len),
            id: Le16::new(id),
            flags: Le16::new((slot.flags | ring_flags).bits()),
        };
        self.image.write(slot.location, descriptor.as_bytes());
    }

    /// Returns the write that applies `mutation` to `chain` as it is in `image`, or `None` if the
    /// mutation is to the chain's structure, or the descriptor is outside the image.
    pub(super) fn compute_patch(
        &self,
        image: &Image,
        chain: &Chain,
        mutation: Mutation,
    ) -> Option<Patch> {
        let (slot, edit) = match mutation {
            Mutation::Descriptor { index, edit } => (chain.slots[usize::from(index)], edit),
            Mutation::Table(edit) => (*chain.slots.last()?, edit),
            Mutation::Data { index, offset, len, value } => {
                let buffer = chain.slots[usize::from(index)];
                let len = buffer.len.saturating_sub(offset.into()).min(len.into()) as usize;
                let bytes = value.to_le_bytes()[..len].to_vec();
                return (len != 0).then(|| (buffer.address.offset(offset.into()), bytes));
            }
            _ => return None,
        };
        let flags_offset = if self.case.format == RingFormat::Split { 12 } else { 14 };
        let flags = image.read_value::<Le16>(slot.location.offset(flags_offset))?.get();
        let link = |next: u16| {
            (flags_offset, [flags | Flags::NEXT.bits(), next].map(u16::to_le_bytes).concat())
        };
        let (offset, bytes) = match edit {
            Edit::Address(address) => {
                let current = image.read_value::<Le64>(slot.location)?.get();
                (0, self.resolve_address(address, current).to_le_bytes().into())
            }
            Edit::Len(len) => (8, len.to_le_bytes().into()),
            Edit::Toggle(flag) => (flags_offset, (flags ^ flag as u16).to_le_bytes().into()),
            Edit::LinkTo(index) => link(chain.slots[usize::from(index)].index),
            Edit::LinkOutOfRange(excess) => link(slot.entry_count.saturating_add(excess)),
            Edit::Id(id) => (12, id.to_le_bytes().into()),
        };
        Some((slot.location.offset(offset), bytes))
    }

    fn resolve_address(&self, address: Address, current: u64) -> u64 {
        match address {
            Address::Unmapped => current | UNMAPPED_ADDRESS,
            Address::Overflow => u64::MAX - 15,
            Address::BeforeEnd(distance) => self.image.ram_end().get() - u64::from(distance),
            Address::InArea(area, offset) => {
                let len = self.case.format.area_lens(self.areas.size)[area as usize];
                get_area_addresses(&self.areas)[area as usize]
                    .offset(usize::from(offset) % len)
                    .get()
            }
            Address::Shifted(distance) => current.wrapping_add_signed(distance.into()),
        }
    }
}
