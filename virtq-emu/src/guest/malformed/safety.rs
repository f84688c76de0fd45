//! Which cases cannot change a disk or a shared directory.
//!
//! A device with weak checks may start a chain in its middle, follow it into unused descriptors, take
//! any buffer for the header, or infer a request's direction from its flags. A header that says "read"
//! is then no protection, and a read that succeeds puts stored data where a header may be read from.
//! So a safe case names no sector or inode that exists, anywhere that a header may be read from.

use super::case::{Case, Request};
use super::mutation::{Address, Area, AreaMutation, Edit, Mutation};
use super::template::DeviceKind;

impl Case {
    /// Whether running it could change a disk or a shared directory.
    ///
    /// The result follows from the requests and mutations, whatever `template.allow_writes` is, so it
    /// holds for a file from anywhere. It is `true` if a custom device's requests have contents, since
    /// their meaning is unknown.
    pub fn needs_allow_writes(&self) -> bool {
        let is_custom = matches!(self.template.device, DeviceKind::Custom(_));
        let mut buffers = self.requests().flat_map(|request| &request.buffers);
        self.validate().is_err()
            || is_custom && buffers.any(|buffer| !buffer.prefix.is_empty())
            || !self.is_safe()
    }

    /// Whether the case is within its limits, and is safe unless its template allows writes.
    pub(super) fn is_permitted(&self) -> bool {
        self.validate().is_ok() && (self.template.allow_writes || self.is_safe())
    }

    fn is_safe(&self) -> bool {
        let template = self.template.clone().with_allow_writes(false);
        let min_header_len = template.min_header_len();
        let is_request_safe = |request: &Request| {
            template.find_request(&request.buffers).is_some()
                && request.buffers[0].len >= min_header_len
                && (request.mutations.iter())
                    .all(|&mutation| is_mutation_safe(request, mutation, min_header_len))
        };
        // Completions would then overwrite descriptors.
        let is_overlap = |mutation: &_| matches!(mutation, AreaMutation::DeviceOverDescriptor(_));
        // With `allow_writes`, unused descriptors are zero, which is a valid header.
        !self.template.allow_writes
            && (self.steps.is_empty() || !self.area_mutations.iter().any(is_overlap))
            && self.requests().all(is_request_safe)
            && self.iter_rewrites().all(|(request, mutation)| {
                request.is_some_and(|request| is_mutation_safe(request, mutation, min_header_len))
            })
    }
}

fn is_mutation_safe(request: &Request, mutation: Mutation, min_header_len: u32) -> bool {
    let (index, edit) = match mutation {
        Mutation::Descriptor { index, edit } => (Some(usize::from(index)), edit),
        Mutation::Table(edit) => (None, edit),
        Mutation::Data { .. } => return false,
        _ => return true,
    };
    match edit {
        Edit::Len(len) => index != Some(0) || len == 0 || len >= min_header_len,
        // The last 8 bytes of a descriptor, read as a sector, are 2^32 or more.
        Edit::Address(Address::InArea(Area::Descriptors, offset)) => {
            let buffer = index.and_then(|index| request.iter_buffers().nth(index));
            offset.is_multiple_of(16) && buffer.is_some_and(|(_, is_writable)| is_writable)
        }
        Edit::Address(Address::InArea(..) | Address::Shifted(_)) => false,
        _ => true,
    }
}
