//! The block driver and the block device.

mod shadow;
mod slices;
mod zero_copy;

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::wire::blk::{Header, S_OK, S_UNSUPP, SECTOR_SIZE};
use virtq::{Error, Options, Platform, Transport};
use virtq_emu::BlkDevice;
use virtq_emu::fuzz::{FuzzInput, ServedRequest};

use self::shadow::{INITIAL, generate_data};
use self::slices::{READ_ONLY_SECTORS, SliceCall, SliceCaller};
use self::zero_copy::{Disk, RequestTracker};
use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

#[derive(Arbitrary, Clone, Copy)]
pub struct BlkTarget {
    geometry: u8,
}

#[derive(Arbitrary)]
enum Operation {
    WriteAndRead(SliceCall),
    Read(SliceCall),
    Write(SliceCall),
    Flush(SliceCall),
    Discard(SliceCall),
    WriteZeroes(SliceCall),
    CheckWriteOrdering { start: u8 },
    RunTasks,
    Submit { count: u8, selector: u8 },
    Call { selector: u8 },
    KickAndStepDevice,
    Reap { limit: u8 },
    SetArmed(bool),
    HandleInterrupt,
    RefreshCapacity,
    GetId,
}

impl BlkTarget {
    /// Returns the sector count, `seg_max` and `size_max`. Small limits divide a short transfer into many
    /// requests. The rare large disks exceed a staging buffer.
    fn get_geometry(self) -> (usize, u32, u32) {
        let (writable_count, seg_max, size_max) = match self.geometry {
            0xf8.. => (256, 8, 8192),
            0xf0.. => (256, 1, 1 << 20),
            small => [(16, 2, 256), (16, 3, 700), (16, 14, 1 << 16)][usize::from(small % 3)],
        };
        (READ_ONLY_SECTORS + writable_count, seg_max, size_max)
    }
}

impl DeviceTarget for BlkTarget {
    type Model = BlkDevice;
    type Driver = Disk;

    fn new_model(self) -> BlkDevice {
        let (sector_count, seg_max, size_max) = self.get_geometry();
        let mut model = BlkDevice::in_memory(sector_count * SECTOR_SIZE)
            .with_segment_limits(seg_max, size_max)
            .with_range_limit(5)
            .with_id("id");
        let image = model.memory().expect("the disk is in memory");
        image.copy_from_slice(&generate_data(0..sector_count, INITIAL));
        model
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Disk, Error> {
        Disk::with_options(transport, platform, options)
    }

    fn get_device(disk: &Disk) -> &Device {
        disk.device()
    }

    fn run_operations(
        self,
        mut driver: Disk,
        context: &DriverContext<'_, BlkDevice>,
        input: &mut FuzzInput<'_>,
    ) {
        let disk = &mut driver;
        let mut slices = SliceCaller::new(disk, self.get_geometry().0, context);
        let mut requests = RequestTracker::new(context);
        while let Some(operation) = input.next_operation() {
            match operation {
                Operation::WriteAndRead(call) => {
                    slices.write(disk, call);
                    slices.read(disk, call);
                }
                Operation::Read(call) => slices.read(disk, call),
                Operation::Write(call) => slices.write(disk, call),
                Operation::Flush(call) => slices.flush(disk, call),
                Operation::Discard(call) => slices.discard(disk, call),
                Operation::WriteZeroes(call) => slices.write_zeroes(disk, call),
                Operation::CheckWriteOrdering { start } => slices.check_write_ordering(disk, start),
                Operation::RunTasks => slices.run_tasks(disk, input),
                Operation::Submit { count, selector } => {
                    slices.has_other_requests.set(true);
                    (0..=count % 8).for_each(|index| requests.submit(disk, selector ^ index));
                }
                Operation::Call { selector } => {
                    slices.has_other_requests.set(true);
                    requests.call(disk, selector);
                }
                Operation::KickAndStepDevice => {
                    disk.kick();
                    disk.device().idle();
                }
                Operation::Reap { limit } => requests.reap(disk, usize::from(limit % 16)),
                Operation::SetArmed(true) => _ = disk.arm(),
                Operation::SetArmed(false) => disk.disarm(),
                Operation::HandleInterrupt => _ = disk.device().interrupts().handle(),
                Operation::RefreshCapacity => _ = context.check(disk.refresh_capacity()),
                Operation::GetId => {
                    let id = context.check(disk.id(context.timeout()));
                    context.expect(id.is_none_or(|id| id.as_bytes() == b"id"), "the id is wrong");
                }
            }
        }
        requests.close(driver);
        slices.assert_guard_intact();
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        // Two sectors from sector 1.
        let segment: &[u8] = &[1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0];
        let requests = [
            (Header::IN, &[][..]),
            (Header::OUT, &[7; SECTOR_SIZE]),
            (Header::FLUSH, &[]),
            (Header::GET_ID, &[]),
            (Header::DISCARD, segment),
            (Header::WRITE_ZEROES, segment),
        ];
        requests.map(|(kind, data)| [&kind.to_le_bytes(), &[0; 12][..], data].concat()).into()
    }

    fn request_checker() -> impl FnMut(ServedRequest<'_, BlkDevice>) {
        |served| {
            assert!(matches!(served.response, [.., S_OK..=S_UNSUPP]), "no status in {served:?}")
        }
    }
}
