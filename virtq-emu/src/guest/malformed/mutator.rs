//! Choosing mutations, with a bias to the values at which checks fail.

use strum::VariantArray;
use virtq::wire::RingFormat;

use super::case::{Case, Layout, Request};
use super::choices::Choices;
use super::mutation::{Address, Area, AreaMutation, Edit, Flag, Mutation};

/// Changes the layout of `request`, which is in or for `case`, or adds a mutation to it.
pub(super) fn mutate_request(case: &Case, request: &mut Request, choices: &mut Choices<'_>) {
    let (size, is_split) = (case.queue_size, case.format == RingFormat::Split);
    let mutation = match choices.choose_index(20) {
        14 | 15 => {
            let count = choices.choose(&[1, 1, 1, 2, 3, size - 1, size, 1024]).max(1);
            let len = choices.choose(&[512, 0, 1, 16, 4096, 1 << 16, 1 << 31]);
            Mutation::Append { count, len, is_writable: choices.choose_one_in(2) }
        }
        16 => {
            let layouts = [Layout::IndirectTail, Layout::IndirectHead, Layout::Nested];
            return request.layout = choices.choose(&layouts);
        }
        17 => Mutation::PublishTwice,
        18 if is_split => Mutation::HeadOutOfRange(choices.choose_excess()),
        19 if is_split => {
            let size = size as i16;
            Mutation::AvailableIndex(choices.choose(&[1, -1, -2, size - 1, size, -size, i16::MIN]))
        }
        _ => choose_field_mutation(case, request, choices),
    };
    request.mutations.push(mutation);
}

/// Chooses a mutation of one field, which may also be applied in flight.
pub(super) fn choose_field_mutation(
    case: &Case,
    request: &Request,
    choices: &mut Choices<'_>,
) -> Mutation {
    let buffer_count = request.count_buffers();
    if case.template.allow_writes && choices.choose_one_in(3) {
        choose_data(request, choices)
    } else if request.layout != Layout::Direct && choices.choose_one_in(3) {
        Mutation::Table(choose_edit(case, buffer_count, 16 * buffer_count as u32, choices))
    } else {
        let index = choices.choose_index(buffer_count);
        let len = request.iter_buffers().nth(index.into()).map_or(0, |(len, _)| len);
        Mutation::Descriptor { index, edit: choose_edit(case, buffer_count, len, choices) }
    }
}

fn choose_data(request: &Request, choices: &mut Choices<'_>) -> Mutation {
    let readable_count = request.buffers.iter().filter(|buffer| !buffer.is_writable).count();
    // The header decides most of what a device does.
    let index =
        if choices.choose_one_in(4) { choices.choose_index(readable_count.max(1)) } else { 0 };
    let buffer_len = request.buffers[usize::from(index)].len.clamp(1, 64);
    let len: u8 = choices.choose(&[4, 1, 2, 8]);
    let offset = choices.choose_index(buffer_len as usize) / u16::from(len) * u16::from(len);
    let max = u64::MAX >> (64 - 8 * len);
    let value = match choices.choose_index(4) {
        0 | 1 => choices.choose_u16(0..=64).into(),
        2 => choices.choose(&[max, max / 2, max / 2 + 1, 4097, 1 << 16, (1 << 16) + 1]),
        _ => choices.choose_u64(),
    };
    Mutation::Data { index, offset, len, value: value & max }
}

/// Chooses an edit of a descriptor of `len` bytes, in a chain of `buffer_count` buffers.
fn choose_edit(case: &Case, buffer_count: usize, len: u32, choices: &mut Choices<'_>) -> Edit {
    let (size, is_split) = (case.queue_size, case.format == RingFormat::Split);
    match choices.choose_index(12) {
        0..4 => Edit::Len(choose_len(len, choices)),
        4..7 => Edit::Address(choose_address(case, len, choices)),
        7 | 8 => Edit::Toggle(choices.choose(&[Flag::Write, Flag::Next, Flag::Indirect])),
        9 => Edit::Toggle(choices.choose(Flag::VARIANTS)),
        10 if is_split => Edit::LinkTo(choices.choose_index(buffer_count)),
        _ if is_split => Edit::LinkOutOfRange(choices.choose_excess()),
        _ => Edit::Id(choices.choose(&[0, size - 1, size, u16::MAX])),
    }
}

fn choose_len(len: u32, choices: &mut Choices<'_>) -> u32 {
    match choices.choose_index(4) {
        0 => choices.choose(&[0, 1, len / 2]),
        1 => len.wrapping_add_signed(choices.choose(&[-1, 1, -16, 16, 512])),
        2 => choices.choose(&[4096, 0xffff, 1 << 16, 1 << 20, 1 << 31, u32::MAX - 15, u32::MAX]),
        _ => choices.choose_u16(0..=len.saturating_mul(2).min(0xffff) as u16).into(),
    }
}

fn choose_address(case: &Case, len: u32, choices: &mut Choices<'_>) -> Address {
    let len = len.clamp(1, 0xffff) as u16;
    match choices.choose_index(if case.template.allow_writes { 7 } else { 5 }) {
        0 => Address::Unmapped,
        1 => Address::Overflow,
        2 | 3 => Address::BeforeEnd(choices.choose(&[len - 1, len, len / 2, 1, 0])),
        4 => {
            let index = choices.choose_index(case.queue_size.min(4096).into());
            Address::InArea(Area::Descriptors, 16 * index)
        }
        5 => Address::InArea(choices.choose(Area::VARIANTS), choices.choose_u16(0..=255)),
        _ => Address::Shifted(choices.choose(&[1, -1, 2, 4, 8, 16, -16])),
    }
}

pub(super) fn choose_area_mutation(case: &Case, choices: &mut Choices<'_>) -> AreaMutation {
    let area = choices.choose(Area::VARIANTS);
    match choices.choose_index(4) {
        0 => AreaMutation::Misaligned(area),
        1 => AreaMutation::PastEnd(area),
        2 => AreaMutation::Unmapped(area),
        _ => AreaMutation::DeviceOverDescriptor(choices.choose_index(case.queue_size.into())),
    }
}

/// Chooses a start index such that an index wraps, or crosses 2^15, within the case's requests.
pub(super) fn choose_start_index(case: &Case, choices: &mut Choices<'_>) -> u16 {
    let size = case.queue_size;
    let (boundary, entry_count) = match case.format {
        RingFormat::Split => (choices.choose(&[0, 0, 1 << 15, size]), case.requests().count()),
        RingFormat::Packed => (choices.choose(&[size, 2 * size]), case.count_ring_entries()),
    };
    boundary.wrapping_sub(choices.choose_index(entry_count + 1))
}
