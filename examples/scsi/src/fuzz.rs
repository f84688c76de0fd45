//! The bodies of the two fuzz targets, which the tests also run.

use virtq::zerocopy::IntoBytes;
use virtq_emu::fuzz::{self, DriverHarness, RunReport};

use crate::driver::Scsi;
use crate::model::{BLOCK_SIZE, ScsiDevice};
use crate::wire::*;

/// Each of its 16 blocks is filled with its number.
fn create_model() -> ScsiDevice {
    ScsiDevice::new((0..16).map(|number| [number; BLOCK_SIZE]).collect())
}

/// The driver, under a device that may be awkward or hostile.
pub fn fuzz_driver(input: &[u8]) -> RunReport {
    DriverHarness::new().run(input, create_model(), |context, input| {
        let mut scsi = Scsi::new(context.transport()?, context.machine.platform())?;
        let inquiry = scsi.inquire(0, context.timeout())?;
        assert!(context.is_hostile() || inquiry.vendor == *b"virtq   ");
        let disk = scsi.read_capacity(0, context.timeout())?;
        while let Some(byte) = input.next_u8() {
            let (first, count) = (byte % 14, 1 + byte % 3);
            let result = scsi.read(disk, first.into(), count.into(), context.timeout());
            if let Some(data) = context.check(result) {
                let expected = (first..first + count).flat_map(|number| [number; BLOCK_SIZE]);
                assert!(context.is_hostile() || expected.eq(data.iter().copied()));
            }
        }
        Ok(())
    })
}

/// The model, under garbage requests and malformed rings.
pub fn fuzz_model(input: &[u8]) {
    let requests = [
        Request::new(0, &[INQUIRY, 0, 0, 0, 36, 0]),
        Request::new(0, Cdb16::new(SERVICE_ACTION_IN_16, READ_CAPACITY_16, 0, 32).as_bytes()),
        Request::new(0, Cdb16::new(READ_16, 0, 15, 1).as_bytes()),
    ];
    fuzz::device(input, create_model(), &requests.each_ref().map(Request::as_bytes), |served| {
        let (response, data) = served.response.split_at(size_of::<Response>());
        let has_succeeded = response[10..12] == [GOOD, S_OK];
        assert!(has_succeeded || data.is_empty(), "a failed command has data: {served:?}");
    });
}
