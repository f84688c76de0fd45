//! The entropy driver and the entropy device.

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::{Error, Options, Platform, Rng, Transport};
use virtq_emu::RngDevice;
use virtq_emu::fuzz::FuzzInput;

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

/// The device returns only this byte, so any other came from somewhere else.
const ENTROPY_BYTE: u8 = 0x5a;
/// The device has enough bytes for this many reads.
const MAX_OPERATIONS: usize = 256;

#[derive(Arbitrary, Clone, Copy)]
pub struct RngTarget;

#[derive(Arbitrary)]
enum Operation {
    Read,
    Fill,
    TryRead,
    ReadAsync,
}

impl DeviceTarget for RngTarget {
    type Model = RngDevice;
    type Driver = Rng;

    fn new_model(self) -> RngDevice {
        RngDevice::scripted(vec![ENTROPY_BYTE; 32 * MAX_OPERATIONS]).with_answer_limit(9)
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Rng, Error> {
        Rng::with_options(transport, platform, options)
    }

    fn get_device(rng: &Rng) -> &Device {
        rng.device()
    }

    fn run_operations(
        self,
        mut rng: Rng,
        context: &DriverContext<'_, RngDevice>,
        input: &mut FuzzInput<'_>,
    ) {
        for _ in 0..MAX_OPERATIONS {
            let Some(operation) = input.next_operation() else { break };
            let data = &mut [0; 16][..=input.choose_index(16)];
            let result = match operation {
                Operation::Read => rng.read(data, context.timeout()).map(Some),
                Operation::Fill => rng.fill(data, context.timeout()).map(|()| Some(data.len())),
                Operation::TryRead => rng.try_read(data),
                Operation::ReadAsync => context.poll_once(rng.read_async(data)),
            };
            if let Some(len) = context.check(result).flatten() {
                let (entropy, tail) = data.split_at(len);
                assert!(len != 0 && tail.iter().all(|&byte| byte == 0), "read {len}: {data:?}");
                let is_expected = entropy.iter().all(|&byte| byte == ENTROPY_BYTE);
                context.expect(is_expected, "a read returned bytes that the device did not write");
            }
        }
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        vec![Vec::new()]
    }
}
