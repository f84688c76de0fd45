//! The faults of the catalogue, each as a change to a valid case.

use strum::VariantArray;
use virtq::wire::RingFormat;

use super::case::{Case, Layout, Request, Step};
use super::choices::Choices;
use super::generator::{Generator, grow_queue};
use super::limits::{MAX_IMAGE_LEN, MIN_REGION_LEN};
use super::mutation::{Address, Area, AreaMutation, Edit, Flag, Mutation};

/// A case in construction: a valid queue, and valid requests of which the last gets the fault.
pub(super) struct Scenario {
    case: Case,
    prefix: Vec<Request>,
    request: Request,
    choices: Choices<'static>,
    memory_len: usize,
}

impl Scenario {
    pub(super) fn new(generator: &Generator, format: RingFormat, seed: u64) -> Self {
        let mut choices = Choices::from_seed(seed);
        let mut case = generator.choose_queue(format, 8 << choices.choose_index(4), &mut choices);
        let request = generator.choose_request(&case, &mut choices);
        // A fault may publish the request twice, or append two descriptors to it.
        let reserved_count = 2 * request.buffers.len() as u16 + 2;
        if case.queue_size < reserved_count {
            case.queue_size = reserved_count.next_power_of_two();
        }
        let (mut prefix, mut free_count) =
            (Vec::new(), usize::from(case.queue_size - reserved_count));
        for _ in 0..choices.choose_index(8) {
            let request = generator.choose_request(&case, &mut choices);
            let Some(remaining) = free_count.checked_sub(request.buffers.len()) else { break };
            free_count = remaining;
            prefix.push(request);
        }
        Self { case, prefix, request, choices, memory_len: generator.memory_len }
    }

    /// The queue alone.
    pub(super) fn into_empty_case(self) -> Case {
        self.case
    }

    pub(super) fn into_case(mut self) -> Case {
        self.prefix.push(self.request);
        self.case.steps.push(Step::Publish(self.prefix));
        grow_queue(&mut self.case);
        self.case
    }

    fn get_last_index(&self) -> u16 {
        self.request.count_buffers() as u16 - 1
    }

    fn is_last_writable(&self) -> bool {
        self.request.iter_buffers().last().is_some_and(|(_, is_writable)| is_writable)
    }

    fn edit(&mut self, index: u16, edit: Edit) {
        self.request.mutations.push(Mutation::Descriptor { index, edit });
    }

    /// Returns the index and the length of one of the buffers.
    fn choose_buffer(&mut self) -> (u16, u32) {
        let index = self.choices.choose_index(self.request.buffers.len());
        (index, self.request.buffers[usize::from(index)].len)
    }

    /// Appends `count` descriptors with the direction of the last.
    fn append(&mut self, count: u16, len: u32) {
        let is_writable = self.is_last_writable();
        self.request.mutations.push(Mutation::Append { count, len, is_writable });
    }

    /// Keeps the chain in one table, the ring's or an indirect one, so that links stay within it.
    fn use_one_table(&mut self) {
        if self.request.layout == Layout::IndirectTail {
            self.request.layout = Layout::Indirect;
        }
    }

    fn end_with_writable(&mut self) {
        if !self.is_last_writable() {
            self.request.mutations.push(Mutation::Append { count: 1, len: 1, is_writable: true });
        }
    }

    /// Sets the layout of a chain of two descriptors or more.
    pub(super) fn set_layout(&mut self, layout: Layout) {
        if self.request.buffers.len() == 1 {
            self.append(1, 1);
        }
        self.request.layout = layout;
    }

    pub(super) fn set_invalid_size(&mut self) {
        self.case.queue_size += self.choices.choose_u16(1..=self.case.queue_size - 1);
    }

    pub(super) fn misalign_area(&mut self) {
        let area = self.choices.choose(Area::VARIANTS);
        self.case.area_mutations.push(AreaMutation::Misaligned(area));
    }

    pub(super) fn move_area_outside(&mut self) {
        let area = self.choices.choose(Area::VARIANTS);
        let mutations = [AreaMutation::PastEnd(area), AreaMutation::Unmapped(area)];
        self.case.area_mutations.push(self.choices.choose(&mutations));
    }

    pub(super) fn overlap_areas(&mut self) {
        let index = self.choices.choose_index(self.case.queue_size.into());
        self.case.area_mutations.push(AreaMutation::DeviceOverDescriptor(index));
    }

    pub(super) fn advance_index_too_far(&mut self) {
        let error = self.case.queue_size + self.choices.choose_excess().min(0x4000);
        self.prefix.clear();
        self.request.mutations.push(Mutation::AvailableIndex(error as i16));
    }

    pub(super) fn move_index_backwards(&mut self) {
        let distance = self.choices.choose_index(self.case.queue_size.into());
        self.prefix.clear();
        self.request.mutations.push(Mutation::AvailableIndex(-2 - distance as i16));
    }

    pub(super) fn offer_head_out_of_range(&mut self) {
        self.request.mutations.push(Mutation::HeadOutOfRange(self.choices.choose_excess()));
    }

    pub(super) fn offer_twice(&mut self) {
        self.request.mutations.push(Mutation::PublishTwice);
    }

    pub(super) fn set_next_out_of_range(&mut self) {
        let ((index, _), excess) = (self.choose_buffer(), self.choices.choose_excess());
        self.edit(index, Edit::LinkOutOfRange(excess));
    }

    pub(super) fn create_loop(&mut self) {
        // The loop keeps to one direction, or it would also put a readable descriptor last.
        let (last, direction) = (self.get_last_index(), self.is_last_writable());
        let candidates =
            self.request.buffers.iter().filter(|buffer| buffer.is_writable == direction);
        let target = last - self.choices.choose_index(candidates.count());
        self.use_one_table();
        self.edit(last, Edit::LinkTo(target));
    }

    pub(super) fn offer_endless_chain(&mut self) {
        self.prefix.clear();
        self.append(self.case.queue_size - self.request.buffers.len() as u16, 16);
        self.set_next_on_last();
    }

    pub(super) fn set_next_on_last(&mut self) {
        self.request.layout = Layout::Direct;
        self.edit(self.get_last_index(), Edit::Toggle(Flag::Next));
    }

    pub(super) fn set_unavailable_flags(&mut self) {
        self.set_layout(Layout::Direct);
        let index = self.choices.choose_u16(1..=self.get_last_index());
        self.edit(index, Edit::Toggle(Flag::Used));
        if self.choices.choose_one_in(2) {
            self.edit(index, Edit::Toggle(Flag::Avail));
        }
    }

    pub(super) fn offer_over_4_gib(&mut self) {
        let len = (self.memory_len.max(MIN_REGION_LEN) - MAX_IMAGE_LEN).min(1 << 31) as u32;
        self.prefix.clear();
        self.request.layout = Layout::Direct;
        self.append(((1 << 32) / u64::from(len) + 1) as u16, len);
    }

    pub(super) fn append_readable(&mut self) {
        self.end_with_writable();
        self.request.mutations.push(Mutation::Append { count: 1, len: 1, is_writable: false });
    }

    pub(super) fn move_buffer_outside(&mut self) {
        let (index, _) = self.choose_buffer();
        self.edit(index, Edit::Address(Address::Unmapped));
    }

    pub(super) fn extend_buffer_past_end(&mut self) {
        let ((index, len), excess) = (self.choose_buffer(), self.choices.choose_excess());
        self.edit(index, Edit::Address(Address::BeforeEnd(len as u16)));
        self.edit(index, Edit::Len(len + 1 + u32::from(excess)));
    }

    pub(super) fn overflow_buffer_address(&mut self) {
        let (index, len) = self.choose_buffer();
        self.edit(index, Edit::Address(Address::Overflow));
        self.edit(index, Edit::Len(len + 16));
    }

    pub(super) fn move_buffer_over_ring(&mut self) {
        let offset = 16 * self.choices.choose_index(self.case.queue_size.into());
        self.end_with_writable();
        self.edit(self.get_last_index(), Edit::Address(Address::InArea(Area::Descriptors, offset)));
    }

    pub(super) fn offer_unnegotiated_table(&mut self) {
        self.case.indirect_desc = false;
        self.prefix.iter_mut().for_each(|request| request.layout = Layout::Direct);
        self.request.layout = Layout::Indirect;
    }

    pub(super) fn edit_table(&mut self, edit: Edit) {
        self.request.layout = Layout::Indirect;
        self.request.mutations.push(Mutation::Table(edit));
    }

    /// Adds from `min` to `max` bytes to the length of a table.
    pub(super) fn extend_table(&mut self, min: u16, max: u16) {
        let len = 16 * self.request.buffers.len() as u32;
        let extra = self.choices.choose_u16(min..=max);
        self.edit_table(Edit::Len(len + u32::from(extra)));
    }

    pub(super) fn overflow_table_address(&mut self) {
        self.edit_table(Edit::Address(Address::Overflow));
        self.extend_table(16, 16);
    }

    /// Puts the chain in a table, with `count` more descriptors, or as many as the queue has.
    pub(super) fn pad_in_table(&mut self, count: Option<u16>) {
        self.request.layout = Layout::Indirect;
        // Whole sectors, so that it is still a read to a block device.
        self.append(count.unwrap_or(self.case.queue_size), 512);
    }
}
