//! A driver that offers valid chains of every layout, through the reference ring.

use virtq::Features;
use virtq_emu::fuzz::FuzzInput;

use crate::guest::{BUFFERS, TABLE_LEN, TABLES};
use crate::ring::{Buffer, Descriptor, INDIRECT, NEXT, Ring, Side, WRITE};

const MAX_QUEUE_SIZE: usize = 16;

/// A request, and how to lay it out.
pub struct ChainLayout {
    buffers: [Buffer; 6],
    count: usize,
    /// How many of the buffers go in the ring. The rest go in a table.
    direct: usize,
    /// How far the table is from being aligned.
    misalignment: u64,
    /// Where the search for free descriptors starts.
    rotation: u32,
}

impl ChainLayout {
    pub fn new(input: &mut FuzzInput<'_>, features: Features) -> Self {
        let [counts, layout, seed] = [(); 3].map(|()| usize::from(input.read_u8()));
        let (count, readable) = (1 + counts % 6, counts / 6 % 7);
        let buffers = std::array::from_fn(|index| Buffer {
            address: BUFFERS + ((seed * 3 + index * 41) % 0x300) as u64,
            len: (seed * (index + 1) % 37) as u32,
            writable: index >= readable,
        });
        let indirect = features.contains(Features::INDIRECT_DESC) && layout & 1 != 0;
        Self {
            buffers,
            count,
            direct: if indirect { (layout >> 1 & 3) % count } else { count },
            misalignment: [0, 0, 8, 3][layout >> 3 & 3],
            rotation: (layout >> 5) as u32,
        }
    }

    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers[..self.count]
    }

    /// Gives each buffer a length of up to 1 KiB.
    pub fn resize(&mut self, mut len: impl FnMut() -> u32) {
        self.buffers[..self.count].iter_mut().for_each(|buffer| buffer.len = len());
    }

    /// Returns how many ring entries it takes. A packed ring cannot mix direct and indirect buffers.
    fn count_entries(&self, ring: &Ring<'_>) -> usize {
        match self.count - self.direct {
            0 => self.count,
            _ if ring.packed => 1,
            _ => self.direct + 1,
        }
    }
}

pub struct MockDriver {
    pub position: u32,
    /// A bit for each free id. A split ring's ids are its descriptors.
    free_ids: u32,
    /// For each id in flight, the ids that its chain took.
    chain_ids: [u32; MAX_QUEUE_SIZE],
    /// The newest chain's id, and the addresses of its descriptors.
    pub id: u16,
    pub descriptors: Vec<u64>,
}

impl MockDriver {
    pub fn new(ring: &Ring<'_>) -> Self {
        let descriptors = Vec::with_capacity(8);
        Self { position: 0, free_ids: (1 << ring.size) - 1, chain_ids: [0; _], id: 0, descriptors }
    }

    pub fn can_offer(&self, ring: &Ring<'_>, layout: &ChainLayout) -> bool {
        layout.count_entries(ring) <= self.free_ids.count_ones() as usize
    }

    /// Offers a request for which [`can_offer`](Self::can_offer) holds.
    pub fn offer(&mut self, ring: &Ring<'_>, layout: &ChainLayout) {
        let entries = layout.count_entries(ring);
        let mut ids = [0; 7];
        let free_before = self.free_ids;
        for id in &mut ids[..entries] {
            let from_rotation = self.free_ids >> layout.rotation << layout.rotation;
            *id = if from_rotation == 0 { self.free_ids } else { from_rotation }.trailing_zeros()
                as u16;
            self.free_ids &= !(1 << *id);
        }
        self.id = ids[0];
        self.chain_ids[usize::from(self.id)] = free_before ^ self.free_ids;
        self.descriptors.clear();

        let descriptor = |buffer: &Buffer, has_next: bool, link| Descriptor {
            address: buffer.address,
            len: buffer.len,
            flags: u16::from(buffer.writable) * WRITE + u16::from(has_next) * NEXT,
            link,
        };
        let direct = if layout.direct == layout.count { entries } else { entries - 1 };
        let (direct, indirect) = layout.buffers().split_at(direct);
        let table = TABLES + TABLE_LEN * u64::from(self.id) + layout.misalignment;
        for index in 0..entries {
            let mut entry = match direct.get(index) {
                Some(buffer) => descriptor(buffer, index + 1 < entries, ids[index + 1]),
                None => Descriptor {
                    address: table,
                    len: 16 * indirect.len() as u32,
                    flags: INDIRECT,
                    link: 0,
                },
            };
            let mut position = ids[index].into();
            if ring.packed {
                position = self.position + index as u32;
                entry.flags |= ring.available_flags(position);
                // Only a chain's last descriptor need have its id.
                entry.link = if index + 1 == entries { self.id } else { !0 };
            }
            ring.write_descriptor(ring.descriptor_address(position), entry);
            self.descriptors.push(ring.descriptor_address(position));
        }
        for (index, buffer) in indirect.iter().enumerate() {
            let (address, has_next) =
                (table + 16 * index as u64, !ring.packed && index + 1 < indirect.len());
            ring.write_descriptor(address, descriptor(buffer, has_next, index as u16 + 1));
            self.descriptors.push(address);
        }
        if ring.packed {
            self.position += entries as u32;
        } else {
            ring.write_u16(ring.avail_entry_address(self.position), self.id);
            self.position += 1;
            ring.set_index(Side::Driver, self.position as u16);
        }
    }

    /// The ids of the chains that the device has not used.
    pub fn in_flight(&self) -> impl Iterator<Item = u16> {
        (0..).zip(self.chain_ids).filter(|&(_, ids)| ids != 0).map(|(id, _)| id)
    }

    /// Frees the descriptors of a chain that the device has used.
    pub fn free_chain(&mut self, id: u16) {
        self.free_ids |= self.chain_ids.get_mut(usize::from(id)).map_or(0, std::mem::take);
    }
}
