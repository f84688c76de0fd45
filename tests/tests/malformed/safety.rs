//! No default case names a sector or an inode that exists, however a device misreads its chains.

use virtq::wire::RingFormat;
use virtq_emu::guest::malformed::*;

use crate::{RAM, create_generator};

/// Every header of `len` bytes that a device could read from the buffers: it starts at any descriptor,
/// ignores directions and lengths or gathers from any two descriptors, and drops an address's top bit.
fn list_headers(plan: &Plan, len: usize) -> Vec<Vec<u8>> {
    let mut memory = plan.to_final_bytes();
    let image_len = memory.len();
    memory.resize(image_len + len, FILLER);
    let mut buffers: Vec<(usize, usize)> = (memory[..image_len].as_chunks::<16>().0.iter())
        .filter_map(|bytes| {
            let address = u64::from_le_bytes(*bytes.first_chunk()?) & !(1 << 63);
            let offset = usize::try_from(address.checked_sub(RAM.0.get())?).ok()?;
            let buffer_len = u32::from_le_bytes(*bytes[8..].first_chunk()?) as usize;
            (offset < image_len).then_some((offset, buffer_len.min(len)))
        })
        .collect();
    buffers.sort_unstable();
    buffers.dedup();
    let mut headers = Vec::new();
    for &(first, first_len) in &buffers {
        headers.push(memory[first..][..len].to_vec());
        for &(second, _) in buffers.iter().filter(|_| (1..len).contains(&first_len)) {
            headers.push(
                [&memory[first..][..first_len], &memory[second..][..len - first_len]].concat(),
            );
        }
    }
    headers
}

fn read_u64(header: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(*header[offset..].first_chunk().unwrap())
}

/// Counts the cases in which a header of `len` bytes satisfies `reaches_storage`.
fn count_unsafe_cases(template: Template, len: usize, reaches_storage: fn(&[u8]) -> bool) -> usize {
    let generator = create_generator(template);
    let is_unsafe = |&seed: &u64| {
        let case = generator.mutate(&generator.generate(seed), seed);
        assert_eq!(case.needs_allow_writes(), case.template.allow_writes, "{case:?}");
        list_headers(&case.build(RAM).unwrap(), len).iter().any(|header| reaches_storage(header))
    };
    (0..if generator.template.allow_writes { 10 } else { 300 }).filter(is_unsafe).count()
}

/// Checks that the default template never reaches storage, and that the other does.
fn assert_safe_by_default(device: DeviceKind, len: usize, reaches_storage: fn(&[u8]) -> bool) {
    let template = Template::new(device);
    assert_eq!(count_unsafe_cases(template.clone(), len, reaches_storage), 0);
    assert_ne!(count_unsafe_cases(template.with_allow_writes(true), len, reaches_storage), 0);
}

#[test]
fn no_block_header_reads_or_writes_a_sector_below_2_tib() {
    assert_safe_by_default(DeviceKind::Block, 16, |header| {
        matches!(header, [0 | 1, 0, 0, 0, ..]) && read_u64(header, 8) < 1 << 32
    });
}

#[test]
fn no_scsi_command_to_the_disk_accesses_a_block_that_exists() {
    assert_safe_by_default(DeviceKind::Scsi, 51, |header| {
        let is_harmless = match header[19] {
            0x00 | 0x12 | 0x25 => true,
            opcode => opcode == 0x88 && header[21] == FILLER,
        };
        header.starts_with(&[1, 0, 0x40, 0]) && !is_harmless
    });
}

#[test]
fn no_fuse_request_names_the_root_inode() {
    assert_safe_by_default(DeviceKind::FileSystem, 40, |header| {
        (1..64).contains(&(read_u64(header, 0) >> 32)) && read_u64(header, 16) == 1
    });
}

#[test]
fn a_case_is_judged_by_its_contents_and_not_by_its_template() {
    let needs_allow_writes = |buffers: &str, mutations: &[Mutation]| {
        let buffers = buffers.split(',').map(|buffer| buffer.parse().unwrap()).collect();
        let mut case = Case::new(Template::new(DeviceKind::Block), RingFormat::Split, 8);
        let request = Request { mutations: mutations.into(), ..Request::new(buffers) };
        case.steps.push(Step::Publish(vec![request]));
        case.needs_allow_writes()
    };
    let read = "r16=00000000,w512,w1";
    assert!(!needs_allow_writes(read, &[]));
    assert!(needs_allow_writes("r16=01000000000000000000000000000000,r512,w1", &[]));
    assert!(needs_allow_writes("r4=00000000,r12,w513", &[]));
    assert!(needs_allow_writes(read, &[Mutation::Data { index: 0, offset: 8, len: 8, value: 0 }]));
    for edit in [Edit::Len(4), Edit::Address(Address::InArea(Area::Device, 0))] {
        assert!(needs_allow_writes(read, &[Mutation::Descriptor { index: 0, edit }]));
    }
}
