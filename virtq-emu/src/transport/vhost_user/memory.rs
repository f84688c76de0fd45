//! The guest's memory, as the front end shares it.

use std::fs::File;
use std::io::{self, Error};
use std::sync::Arc;

use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, VhostUserMemoryRegion};
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, MmapRegion,
};

use crate::memory::GuestMemory;

/// As many as one message can carry.
pub(super) const MAX_REGIONS: usize = MAX_ATTACHED_FD_ENTRIES;

#[derive(Clone, Default)]
pub(super) struct MemoryTable(Vec<Region>);

#[derive(Clone)]
struct Region {
    mapping: Arc<GuestRegionMmap>,
    /// Its address in the front end's process, in which ring addresses are given.
    user_address: u64,
}

impl MemoryTable {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, region: &VhostUserMemoryRegion, file: File) -> io::Result<()> {
        let VhostUserMemoryRegion { guest_phys_addr, memory_size, user_addr, mmap_offset } =
            *region;
        let to_error = |reason: &dyn std::fmt::Display| {
            Error::other(format!(
                "the region of {memory_size} bytes at {guest_phys_addr:#x} {reason}"
            ))
        };
        if self.0.len() == MAX_REGIONS {
            return Err(to_error(&format_args!("is one more than {MAX_REGIONS}")));
        }
        if user_addr.checked_add(memory_size).is_none() {
            return Err(to_error(&"passes the front end's last address"));
        }
        // Touching a page past the file's end would kill the process.
        let metadata = file.metadata()?;
        let end = mmap_offset.checked_add(memory_size);
        if !metadata.is_file() || end.is_none_or(|end| end > metadata.len()) {
            return Err(to_error(&"does not lie within a file"));
        }
        let mapping = MmapRegion::from_file(FileOffset::new(file, mmap_offset), memory_size as _)
            .map_err(|error| to_error(&format_args!("cannot be mapped: {error}")))?;
        let mapping = GuestRegionMmap::new(mapping, GuestAddress(guest_phys_addr))
            .ok_or_else(|| to_error(&"passes the last address"))?;
        self.0.push(Region { mapping: Arc::new(mapping), user_address: user_addr });
        self.0.sort_by_key(|region| region.mapping.start_addr());
        Ok(())
    }

    pub(super) fn remove(&mut self, region: &VhostUserMemoryRegion) -> io::Result<()> {
        let key = (region.guest_phys_addr, region.memory_size);
        let index = self
            .0
            .iter()
            .position(|Region { mapping, .. }| (mapping.start_addr().0, mapping.len()) == key);
        self.0.remove(index.ok_or_else(|| Error::other("there is no such region"))?);
        Ok(())
    }

    /// The guest's address for one of the front end's.
    pub(super) fn translate(&self, user_address: u64) -> Option<u64> {
        self.0.iter().find_map(|Region { mapping, user_address: start }| {
            let offset =
                user_address.checked_sub(*start).filter(|&offset| offset < mapping.len())?;
            Some(mapping.start_addr().0 + offset)
        })
    }

    pub(super) fn to_guest_memory(&self) -> io::Result<GuestMemory> {
        if self.0.is_empty() {
            return Ok(GuestMemory::none());
        }
        let mappings = self.0.iter().map(|region| Arc::clone(&region.mapping)).collect();
        let mapped = GuestMemoryMmap::from_arc_regions(mappings)
            .map_err(|_| Error::other("two regions overlap"))?;
        #[allow(unsafe_code)]
        // SAFETY: the mappings are shared, readable and writable, and lie within their files. This
        // process reaches them under the session's lock, and copies a value before it checks it.
        Ok(unsafe { GuestMemory::from_mmap(mapped) })
    }
}
