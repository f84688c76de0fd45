//! The static pool and the carveout, as allocators.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::thread;

use fastrand::Rng;
use virtq::dma::{Carveout, Region, Usage};
use virtq::queue::Writable;
use virtq::{Buffer, DeviceAddress, Features, Options, Platform, Pool, Queue};
use virtq_tests::FakeTransport;

const LINE: usize = 64;

fn pool<const BYTES: usize>(pool: &'static Pool<BYTES>) -> impl Platform + Clone {
    // SAFETY: no device is given this platform.
    unsafe { pool.identity_mapped() }
}

fn free_region(platform: &impl Platform, (region, layout): (Region, Layout)) {
    // SAFETY: callers pass what the platform gave, and use it no more.
    unsafe { platform.free_shared(region, layout, Usage::Buffer) };
}

/// Takes every line that is left.
fn allocate_all(platform: &impl Platform) -> Vec<(Region, Layout)> {
    let line = Layout::new::<[u8; LINE]>();
    std::iter::from_fn(|| Some((platform.alloc_shared(line, Usage::Buffer)?, line))).collect()
}

/// Allocations fit their layouts, share no line, and fail only when no gap would hold them.
fn check_against_a_map(platform: &impl Platform, lines: usize) {
    let all = allocate_all(platform);
    assert_eq!(all.len(), lines);
    let origin = all[0].0;
    let (start, end) = (origin.pointer.addr().get(), origin.pointer.addr().get() + lines * LINE);
    all.into_iter().for_each(|line| free_region(platform, line));

    let (mut rng, mut live) = (Rng::with_seed(1), BTreeMap::<usize, (Region, Layout)>::new());
    let mut refusals = 0;
    for _ in 0..5000 {
        if rng.u8(..5) < 2 && !live.is_empty() {
            let address = *live.keys().nth(rng.u32(..live.len() as u32) as usize).unwrap();
            free_region(platform, live.remove(&address).unwrap());
            continue;
        }
        let max_len = 1 << rng.u8(..14);
        let layout =
            Layout::from_size_align(rng.u16(1..=max_len).into(), 1 << rng.u8(..13)).unwrap();
        let ends = live
            .iter()
            .map(|(address, (_, layout))| address + layout.size().next_multiple_of(LINE));
        let mut gaps = [start].into_iter().chain(ends).zip(live.keys().copied().chain([end]));
        let Some(region) = platform.alloc_shared(layout, Usage::Buffer) else {
            assert!(
                gaps.all(|(from, to)| from.next_multiple_of(layout.align()) + layout.size() > to)
            );
            refusals += 1;
            continue;
        };
        let address = region.pointer.addr().get();
        assert!(address.is_multiple_of(layout.align().max(LINE)));
        assert!(gaps.any(|(from, to)| from <= address && address + layout.size() <= to));
        assert_eq!(region.address, origin.address.offset(address - start));
        // SAFETY: the allocation is ours. Filling it would wreck any bookkeeping that lay in it.
        unsafe { region.pointer.write_bytes(0xff, layout.size()) };
        live.insert(address, (region, layout));
    }
    assert!(refusals > 100);
    live.into_values().for_each(|allocation| free_region(platform, allocation));
    let whole = Layout::from_size_align(lines * LINE, 1).unwrap();
    assert_eq!(platform.alloc_shared(whole, Usage::Ring), Some(origin));
}

#[test]
fn a_pool_follows_the_model() {
    static ROUND: Pool<{ 64 * 1024 }> = Pool::new();
    static ODD: Pool<20_001> = Pool::new();
    check_against_a_map(&pool(&ROUND), 1022);
    check_against_a_map(&pool(&ODD), 311);
}

#[test]
fn a_carveout_at_an_odd_address_follows_the_model() {
    static PRIVATE: Pool<4096> = Pool::new();
    let mut memory = vec![0_u8; 40_000];
    let skip = memory.as_ptr().align_offset(LINE) + 1;
    let window = NonNull::from(&mut memory[skip..][..500 * LINE]);
    let start = Region { pointer: window.cast(), address: DeviceAddress::new(0x1_0000_0001) };
    // SAFETY: the window outlives the platform, which no device is given.
    check_against_a_map(
        &unsafe { Carveout::new(pool(&PRIVATE), start, window.len()) }.unwrap(),
        499,
    );
    assert_eq!(allocate_all(&pool(&PRIVATE)).len(), 63);
}

#[test]
fn a_fragmented_pool_refuses_what_does_not_fit_and_coalesces() {
    static POOL: Pool<8192> = Pool::new();
    let (platform, two_lines) = (pool(&POOL), Layout::new::<[u8; LINE + 1]>());
    let lines = allocate_all(&platform);
    lines.iter().step_by(2).for_each(|&line| free_region(&platform, line));
    assert_eq!(platform.alloc_shared(two_lines, Usage::Buffer), None);
    free_region(&platform, lines[65]);
    assert_eq!(platform.alloc_shared(two_lines, Usage::Buffer), Some(lines[64].0));
}

#[test]
fn tiny_pools_and_oversized_layouts_fail_to_allocate() {
    static NONE: Pool<0> = Pool::new();
    static LINE_ONLY: Pool<64> = Pool::new();
    static SOME: Pool<8192> = Pool::new();
    assert!(allocate_all(&pool(&NONE)).is_empty() && allocate_all(&pool(&LINE_ONLY)).is_empty());
    for (size, align) in [(isize::MAX as usize, 1), (1, 1 << (usize::BITS - 2)), (8192, 1)] {
        assert_eq!(pool(&SOME).alloc_private(Layout::from_size_align(size, align).unwrap()), None);
    }
}

#[test]
fn threads_never_get_the_same_bytes() {
    static POOL: Pool<{ 16 * 1024 }> = Pool::new();
    thread::scope(|scope| {
        for mark in 1..=3 {
            scope.spawn(move || {
                for len in 1..1000 {
                    let mut buffer = Buffer::new(&pool(&POOL), len).unwrap();
                    assert!(*buffer == vec![0; len]);
                    buffer.fill(mark);
                    assert!(*buffer == vec![mark; len]);
                }
            });
        }
    });
    assert_eq!(allocate_all(&pool(&POOL)).len(), 255);
}

#[test]
fn an_offset_mapped_pool_returns_physical_addresses_for_rings_and_buffers() {
    const BYTES: u64 = 64 * 1024;
    static POOL: Pool<{ BYTES as usize }> = Pool::new();
    let base = (&raw const POOL).addr() as u64;
    // Below and above the virtual address, which on a 32-bit target means above 4 GiB.
    for physical in [0x1000, 0xffff_0000_0000] {
        // SAFETY: no device is given this platform.
        let platform = unsafe { POOL.offset_mapped(base.wrapping_sub(physical)) };
        // SAFETY: nothing plays the device.
        let (_queue, areas): (Queue<Writable>, _) =
            unsafe { FakeTransport::create_queue(platform, Features::VERSION_1, Options::new()) }
                .unwrap();
        assert!((physical..physical + BYTES).contains(&areas.descriptors.get()));
        let buffer = Buffer::new(&platform, 64).unwrap();
        assert_eq!(buffer.address().get() - physical, buffer.as_ptr().addr() as u64 - base);
    }
}
