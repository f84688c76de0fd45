//! The table of faults: the rule that each breaks in each ring format, and its mutation.

use super::case::Layout;
use super::mutation::{Address, Edit};
use super::scenario::Scenario;
use crate::rules::{self, Rule};

/// What a robust device does about a [`Fault`](super::Fault).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It does not enable the queue.
    RefuseQueue,
    /// It serves the [valid requests](super::Ring::sound_requests), and stops.
    Stop,
    /// It serves everything, since real drivers break this rule.
    Serve,
}

pub(super) struct Entry {
    pub(super) name: &'static str,
    pub(super) summary: &'static str,
    pub(super) split: Option<&'static Rule>,
    pub(super) packed: Option<&'static Rule>,
    pub(super) verdict: Verdict,
    pub(super) mutate: fn(&mut Scenario),
}

macro_rules! faults {
    (@rule _) => { None };
    (@rule $rule:ident) => { Some(rules::$rule) };
    ($($name:literal, $split:tt, $packed:tt, $summary:literal, $verdict:ident($mutate:expr);)+) => {
        pub(super) const FAULTS: &[Entry] = &[$(Entry {
            name: $name,
            summary: $summary,
            split: faults!(@rule $split),
            packed: faults!(@rule $packed),
            verdict: Verdict::$verdict,
            mutate: $mutate,
        }),+];
    };
}

faults! {
    "size", SPLIT_SIZE, _, "The size is not a power of two.", RefuseQueue(Scenario::set_invalid_size);
    "area-misaligned", SPLIT_ALIGN, PACKED_ALIGN, "One of the three areas is misaligned.", RefuseQueue(Scenario::misalign_area);
    "area-outside", QUEUE_MEMORY, QUEUE_MEMORY, "One of the three areas is not in guest memory.", RefuseQueue(Scenario::move_area_outside);
    "areas-overlap", QUEUE_MEMORY, QUEUE_MEMORY, "The device area overlaps the descriptors.", RefuseQueue(Scenario::overlap_areas);
    "index-jump", SPLIT_AVAIL_IDX, _, "The available index offers more than the queue holds.", Stop(Scenario::advance_index_too_far);
    "index-backwards", SPLIT_AVAIL_IDX, _, "The available index goes back.", Stop(Scenario::move_index_backwards);
    "head-out-of-range", SPLIT_INDEX_RANGE, _, "A head is past the end of the table.", Stop(Scenario::offer_head_out_of_range);
    "offered-twice", QUEUE_HEAD_IN_FLIGHT, QUEUE_HEAD_IN_FLIGHT, "One batch has the same id twice.", Stop(Scenario::offer_twice);
    "next-out-of-range", SPLIT_INDEX_RANGE, _, "A `next` is past the end of its table.", Stop(Scenario::set_next_out_of_range);
    "loop", SPLIT_CHAIN_TOTAL_LEN, _, "A chain leads back into itself.", Stop(Scenario::create_loop);
    "endless-chain", _, PACKED_CHAIN_COUNT, "Every entry of the ring has NEXT.", Stop(Scenario::offer_endless_chain);
    "dangling-next", _, PACKED_HEAD_LAST, "A chain's last descriptor has NEXT.", Stop(Scenario::set_next_on_last);
    "wrong-marks", _, PACKED_HEAD_LAST, "A descriptor after the first is not marked available.", Stop(Scenario::set_unavailable_flags);
    "over-4-gib", SPLIT_CHAIN_TOTAL_LEN, SPLIT_CHAIN_TOTAL_LEN, "A chain totals more than 2^32 bytes.", Stop(Scenario::offer_over_4_gib);
    "readable-last", SPLIT_READ_FIRST, PACKED_CHAIN_COUNT, "A readable buffer follows a writable one.", Stop(Scenario::append_readable);
    "buffer-outside", BUFFER_ADDRESS, BUFFER_ADDRESS, "A buffer is not in guest memory.", Stop(Scenario::move_buffer_outside);
    "buffer-past-end", BUFFER_ADDRESS, BUFFER_ADDRESS, "A buffer runs past the end of guest memory.", Stop(Scenario::extend_buffer_past_end);
    "buffer-wraps", BUFFER_ADDRESS, BUFFER_ADDRESS, "A buffer's address and length overflow 64 bits.", Stop(Scenario::overflow_buffer_address);
    "buffer-over-ring", BUFFER_OVER_RING, BUFFER_OVER_RING, "A writable buffer overlaps the descriptors.", Stop(Scenario::move_buffer_over_ring);
    "table-not-negotiated", SPLIT_INDIRECT_FEATURE, PACKED_INDIRECT, "INDIRECT is set without the feature.", Stop(Scenario::offer_unnegotiated_table);
    "table-with-next", SPLIT_INDIRECT_NEXT, PACKED_INDIRECT, "A descriptor has both INDIRECT and NEXT.", Stop(|scenario| scenario.set_layout(Layout::IndirectHead));
    "table-in-chain", _, PACKED_INDIRECT, "INDIRECT follows a descriptor with NEXT.", Stop(|scenario| scenario.set_layout(Layout::IndirectTail));
    "table-nested", SPLIT_INDIRECT_NESTED, _, "A table points to another.", Stop(|scenario| scenario.set_layout(Layout::Nested));
    "table-empty", SPLIT_INDIRECT_TABLE, PACKED_INDIRECT_TABLE, "A table has length 0.", Stop(|scenario| scenario.edit_table(Edit::Len(0)));
    "table-ragged", SPLIT_INDIRECT_TABLE, PACKED_INDIRECT_TABLE, "A table's length is not a multiple of 16.", Stop(|scenario| scenario.extend_table(1, 15));
    "table-outside", BUFFER_ADDRESS, BUFFER_ADDRESS, "A table is not in guest memory.", Stop(|scenario| scenario.edit_table(Edit::Address(Address::Unmapped)));
    "table-wraps", BUFFER_ADDRESS, BUFFER_ADDRESS, "A table's address and length overflow 64 bits.", Stop(Scenario::overflow_table_address);
    "table-long", SPLIT_CHAIN_COUNT, PACKED_CHAIN_COUNT, "A table's chain is longer than the queue.", Serve(|scenario| scenario.pad_in_table(None));
    "table-huge", SPLIT_CHAIN_COUNT, PACKED_CHAIN_COUNT, "A table's chain has over 1024 descriptors.", Stop(|scenario| scenario.pad_in_table(Some(1024)));
}
