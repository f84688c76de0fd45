//! Block calls on slices: copied and direct, completed and abandoned, blocking and `async`.

use std::cell::Cell;
use std::mem::DropGuard;
use std::ops::Range;
use std::task::{Context, Waker};

use arbitrary::Arbitrary;
use virtq::blk::Payload;
use virtq::wire::blk::SECTOR_SIZE;
use virtq::{Blk, Buffer, Error, Wait};
use virtq_emu::BlkDevice;
use virtq_emu::fuzz::FuzzInput;

use super::shadow::{ShadowDisk, UNSPECIFIED, Version, ZEROES, generate_data};
use crate::registers::context::{DriverContext, Event};

/// These sectors are never written, so that reads which overlap other calls have one correct result.
pub const READ_ONLY_SECTORS: usize = 4;
const GUARD_BYTE: u8 = 0xee;
/// The most bytes before a slice, which then starts anywhere in a page.
const MAX_SLICE_OFFSET: usize = 255 * 17;
/// The bytes after the longest slice.
const GUARD_LEN: usize = 64;

/// The sectors of a call, and how it waits.
#[derive(Arbitrary, Clone, Copy)]
pub struct SliceCall {
    start: u8,
    len: u8,
    /// From 0xc0 up, the call times out after up to three polls.
    timeout: u8,
    /// If this is odd, the call claims to have no deadline, which allows direct DMA. It also sets the
    /// slice's offset.
    placement: u8,
}

impl SliceCall {
    fn is_direct(self) -> bool {
        self.placement & 1 != 0
    }

    fn max_polls(self) -> Option<u32> {
        self.timeout.checked_sub(0xc0).map(|polls| u32::from(polls % 4))
    }

    fn offset(self) -> usize {
        17 * usize::from(self.placement & !1)
    }
}

/// Counts its polls. Even with no deadline it expires, since a hostile device may never respond, and the
/// driver must then take a direct slice back from the device.
struct CallWait<W> {
    call: SliceCall,
    timeout: W,
    poll_count: u32,
}

impl<W: Wait> Wait for CallWait<W> {
    fn pause(&mut self) {
        self.poll_count += 1;
    }

    fn sleeps(&self) -> bool {
        false
    }

    fn expired(&mut self) -> bool {
        self.call.max_polls().is_some_and(|max| self.poll_count >= max) || self.timeout.expired()
    }

    fn has_deadline(&self) -> bool {
        !self.call.is_direct()
    }
}

pub struct SliceCaller<'a> {
    context: &'a DriverContext<'a, BlkDevice>,
    shadow: ShadowDisk,
    sector_count: usize,
    /// The slices of direct calls. Between calls it holds `GUARD_BYTE`.
    guest_memory: Buffer,
    guard: Vec<u8>,
    /// The device may hold requests of earlier calls.
    pub has_other_requests: Cell<bool>,
}

impl<'a> SliceCaller<'a> {
    pub fn new(
        disk: &Blk<impl Payload>,
        sector_count: usize,
        context: &'a DriverContext<'a, BlkDevice>,
    ) -> Self {
        let guard = vec![GUARD_BYTE; MAX_SLICE_OFFSET + sector_count * SECTOR_SIZE + GUARD_LEN];
        // The alignment makes page boundaries independent of earlier allocations.
        let guest_memory = Buffer::aligned(disk.device().platform(), guard.len(), 4096);
        let mut guest_memory = guest_memory.expect("guest memory is free");
        guest_memory.copy_from_slice(&guard);
        let (shadow, has_other_requests) = (ShadowDisk::new(sector_count), Cell::new(false));
        Self { context, shadow, sector_count, guest_memory, guard, has_other_requests }
    }

    pub fn read(&mut self, disk: &mut Blk<impl Payload>, call: SliceCall) {
        let (sectors, context) = (self.select_sectors(call), self.context);
        let mut data = self.guard[..sectors.len() * SECTOR_SIZE].to_vec();
        let (mut wait, request_count) =
            (self.create_wait(call), context.device.counters().requests);
        let result = self
            .with_slice(call, &mut data, |slice| disk.read(sectors.start as u64, slice, &mut wait));
        if result.is_err() && !call.is_direct() && sectors.len() == 1 {
            assert!(data == self.guard[..SECTOR_SIZE], "a failed read changed the caller's slice");
        }
        if self.check_result(call, result) {
            self.check_data(sectors.start, &data);
            // The device runs once in each poll.
            let served_count = context.device.counters().requests - request_count;
            if served_count > wait.poll_count.into() && !self.has_other_requests.get() {
                context.record(Event::PipelinedCopy);
            }
        }
    }

    pub fn write(&mut self, disk: &mut Blk<impl Payload>, call: SliceCall) {
        if let Some(version) = self.shadow.allocate_version() {
            self.write_version(disk, call, self.select_sectors(call), version);
        }
    }

    pub fn discard(&mut self, disk: &mut Blk<impl Payload>, call: SliceCall) {
        self.write_version(disk, call, self.select_sectors(call), UNSPECIFIED);
    }

    pub fn write_zeroes(&mut self, disk: &mut Blk<impl Payload>, call: SliceCall) {
        self.write_version(disk, call, self.select_sectors(call), ZEROES);
    }

    pub fn flush(&mut self, disk: &mut Blk<impl Payload>, call: SliceCall) {
        self.check_result(call, disk.flush(self.create_wait(call)));
    }

    /// Abandons a write of two sectors, and then one of the first, with no device step between. The
    /// second must wait for the first to complete, so it must never reach the disk.
    pub fn check_write_ordering(&mut self, disk: &mut Blk<impl Payload>, start: u8) {
        let context = self.context;
        let [Some(first), Some(second)] = [(); 2].map(|()| self.shadow.allocate_version()) else {
            return;
        };
        let call = SliceCall { start, len: 0, timeout: 0xc0, placement: 0 };
        let sector = self.select_sectors(call).start.min(self.sector_count - 2);
        self.write_version(disk, call, sector..sector + 2, first);
        self.write_version(disk, call, sector..sector + 1, second);

        let mut data = [0; 2 * SECTOR_SIZE];
        if context.check(disk.read(sector as u64, &mut data, context.timeout())).is_some() {
            self.check_data(sector, &data);
            let has_both = data[..SECTOR_SIZE] == generate_data(sector..sector + 1, second)
                && data[SECTOR_SIZE..] == generate_data(sector + 1..sector + 2, first);
            context.expect(!has_both, "a write did not wait for an abandoned one that it overlaps");
        }
    }

    /// Polls and cancels up to eight `async` reads and writes of disjoint sectors, in any order.
    pub fn run_tasks(&self, disk: &Blk<impl Payload>, input: &mut FuzzInput<'_>) {
        let (task_count, write_mask) = (1 + input.choose_index(8), input.read_u8());
        let len = (self.sector_count - READ_ONLY_SECTORS) / 8;
        let mut tasks = Vec::from_iter((0..task_count).map(|index| {
            let start = READ_ONLY_SECTORS + index * len;
            Box::pin(self.run_task(disk, start..start + len, write_mask >> index & 1 != 0))
        }));
        while !tasks.is_empty()
            && let Some(step @ ..0xf0) = input.next_u8()
        {
            let index = usize::from(step) % tasks.len();
            let context = &mut Context::from_waker(Waker::noop());
            if step >= 0xc0 || tasks[index].as_mut().poll(context).is_ready() {
                drop(tasks.swap_remove(index));
            }
        }
    }

    /// Checks that the device wrote to no direct slice after its call returned.
    pub fn assert_guard_intact(&self) {
        let is_intact = *self.guest_memory == *self.guard || self.context.has_register_fault();
        assert!(is_intact, "the device wrote outside a direct slice, or after its call");
    }

    async fn run_task(&self, disk: &Blk<impl Payload>, sectors: Range<usize>, is_write: bool) {
        let version = is_write.then(|| self.shadow.allocate_version()).flatten();
        let cancellation = DropGuard::new((), |()| {
            self.context.record(Event::Cancellation);
            self.record_abandoned(version.is_some());
        });
        let mut data = generate_data(sectors.clone(), version.unwrap_or(ZEROES));
        if let Some(version) = version {
            self.shadow.start_write(sectors.clone(), version);
            if self.context.check(disk.write_async(sectors.start as u64, &data).await).is_some() {
                self.shadow.finish_write(sectors, version);
            }
        } else if self
            .context
            .check(disk.read_async(sectors.start as u64, &mut data).await)
            .is_some()
        {
            self.check_data(sectors.start, &data);
        }
        DropGuard::dismiss(cancellation);
    }

    fn write_version(
        &mut self,
        disk: &mut Blk<impl Payload>,
        call: SliceCall,
        sectors: Range<usize>,
        version: Version,
    ) {
        let (range, wait) = (sectors.start as u64..sectors.end as u64, self.create_wait(call));
        self.shadow.start_write(sectors.clone(), version);
        let result = match version {
            UNSPECIFIED => disk.discard(range, wait),
            ZEROES => disk.write_zeroes(range, wait),
            _ => self.with_slice(call, &mut generate_data(sectors.clone(), version), |slice| {
                disk.write(range.start, slice, wait)
            }),
        };
        if result == Err(Error::TimedOut) {
            self.record_abandoned(true);
        }
        if self.check_result(call, result) {
            self.shadow.finish_write(sectors, version);
        }
    }

    /// Runs `action` on `data`, which for a direct call is moved to guest memory and back.
    fn with_slice<T>(
        &mut self,
        call: SliceCall,
        data: &mut [u8],
        action: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        // A device with faulty registers may write anywhere in guest memory, so none is borrowed while it runs.
        if !call.is_direct() || self.context.has_faulty_registers() {
            return action(data);
        }
        let slice = &mut self.guest_memory[call.offset()..][..data.len()];
        slice.copy_from_slice(data);
        let result = action(slice);
        data.copy_from_slice(slice);
        slice.fill(GUARD_BYTE);
        self.assert_guard_intact();
        result
    }

    fn select_sectors(&self, call: SliceCall) -> Range<usize> {
        let writable_count = self.sector_count - READ_ONLY_SECTORS;
        let len = 1 + usize::from(call.len) % writable_count;
        let start = READ_ONLY_SECTORS + usize::from(call.start) % (writable_count - len + 1);
        start..start + len
    }

    fn create_wait(&self, call: SliceCall) -> CallWait<impl Wait + use<>> {
        CallWait { call, timeout: self.context.timeout(), poll_count: 0 }
    }

    /// Returns whether the call succeeded. One with a short timeout may time out on any device.
    fn check_result(&self, call: SliceCall, result: Result<(), Error>) -> bool {
        if result == Err(Error::TimedOut) && call.max_polls().is_some() {
            self.record_abandoned(false);
            return false;
        }
        self.context.check(result).is_some()
    }

    fn check_data(&self, first_sector: usize, data: &[u8]) {
        let is_expected = self.shadow.record_read(first_sector, data);
        self.context.expect(is_expected, "a read returned data that the disk does not hold");
    }

    fn record_abandoned(&self, is_write: bool) {
        self.has_other_requests.set(true);
        if is_write {
            self.context.record(Event::AbandonedWrite);
        }
    }
}
