//! Fuzzing a device model: the input controls the driver.

use std::fmt;

use virtq::device::{Needs, Setup};
use virtq::queue::{Completion, Readable, Writable};
use virtq::wire::{Field, Le16, Le32, QueueIndex, QueueSize};
use virtq::{Buffer, Error, Features, Options, Queue};

use super::input::FuzzInput;
use super::machine::create_machine;
use super::malformed_ring::offer_malformed_ring;
use crate::{Attached, Device, Interface, Machine};

/// Each direction has at most two descriptors, so a request fits the smallest queue.
type Request = ([Option<Readable>; 2], [Option<Writable>; 2]);

/// A request that a model has completed, which [`device`] passes to its callback.
#[non_exhaustive]
pub struct ServedRequest<'a, D> {
    /// The model, after the batch that held this request.
    pub model: &'a D,
    /// The request's queue.
    pub queue: QueueIndex,
    /// The device-readable bytes.
    pub request: &'a [u8],
    /// The number of device-writable bytes.
    pub writable_len: usize,
    /// The bytes that the model wrote.
    pub response: &'a [u8],
}

impl<D> fmt::Debug for ServedRequest<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServedRequest")
            .field("queue", &self.queue)
            .field("request", &self.request)
            .field("writable_len", &self.writable_len)
            .field("response", &self.response)
            .finish_non_exhaustive()
    }
}

/// Sends `model` mutated requests, and passes each one that it completes to `check`.
///
/// The input selects the interface, the features, and a sequence of requests on any queue, writes to the
/// configuration, resets and [malformed](crate::guest::malformed) rings. A request is one of `samples`,
/// or zeroes, [mutated](FuzzInput::mutate) and split into descriptors at any offset. Samples get a fuzzer
/// past a header sooner, and there may be none.
///
/// ```
/// use virtq_emu::{BlkDevice, fuzz};
///
/// # for seed in 0..200 {
/// # let mut random = fastrand::Rng::with_seed(seed);
/// # let input = &[(); 96].map(|()| random.u8(..));
/// let read_sector_0 = [0; 16];
/// fuzz::device(input, BlkDevice::in_memory(4096), &[&read_sector_0], |served| {
///     assert!(matches!(served.response.last(), Some(0..=2)), "no status ends {served:?}");
/// });
/// # }
/// ```
///
/// # Panics
///
/// If the model or `check` does. A [`Violation`](crate::Violation) is the correct response to an invalid
/// request, and is not a finding.
pub fn device<D: Device>(
    input: &[u8],
    model: D,
    samples: &[&[u8]],
    mut check: impl FnMut(ServedRequest<'_, D>),
) {
    let input = &mut FuzzInput::new(input);
    let (device_type, queues) = (model.device_type(), model.queue_count());
    let offered = model.features();
    // PCI would add nothing that a model can observe, and cannot carry every device type.
    let interface = input.choose(&[Interface::Mmio, Interface::Mmio, Interface::LegacyMmio]);
    let machine = &create_machine();
    // Malformed rings have any size.
    let options = input.choose_model(interface, QueueSize::MAX.get()).unwatched();
    let device = &machine.attach(model, options);
    let mut driver = FuzzDriver { machine, device, samples, check: &mut check };
    while let Some(step) = input.next_u8() {
        let features = offered - choose_declined_features(input);
        let needs = Needs { device_type, features, queues };
        // An error means that the model has stopped, and the next step resets it.
        match step % 8 {
            7 => offer_malformed_ring(needs, device, machine, input),
            6 => _ = driver.run(needs, &mut FuzzInput::new(&expand_seed(input.remaining()))),
            _ => _ = driver.run(needs, input),
        }
    }
}

/// Returns pseudo-random bytes that all change with `seed`. A fuzzer changes a few bytes at a time, and so
/// is slow to find a mutation that adds no coverage until all of its bytes are right.
fn expand_seed(seed: &[u8]) -> [u8; 256] {
    let seed =
        seed.iter().fold(0_u64, |hash, &byte| hash.wrapping_mul(257).wrapping_add(byte.into()));
    let mut random = fastrand::Rng::with_seed(seed);
    std::array::from_fn(|_| random.u8(..))
}

/// Half of all drivers accept every feature.
fn choose_declined_features(input: &mut FuzzInput<'_>) -> Features {
    Features::from_bits_retain(match input.choose_index(4) {
        1 => 1 << input.choose_index(64),
        2 => input.read(),
        _ => 0,
    })
}

/// A driver for any device type, whose requests come from the input.
struct FuzzDriver<'a, D> {
    machine: &'a Machine,
    device: &'a Attached<D>,
    samples: &'a [&'a [u8]],
    check: &'a mut dyn FnMut(ServedRequest<'_, D>),
}

impl<D: Device> FuzzDriver<'_, D> {
    /// Initialises the device, sends it requests, and resets it.
    fn run(&mut self, needs: Needs, input: &mut FuzzInput<'_>) -> Result<(), Error> {
        let (transport, options) = (self.device.transport(), Options::new().queue_size(8));
        let mut setup = Setup::new(transport, self.machine.platform(), needs, options)?;
        let mut queues: Vec<(_, Queue<Request>)> = (0..needs.queues)
            .map(QueueIndex)
            .filter_map(|index| Some((index, Queue::new(&mut setup, index).ok()?)))
            .collect();
        let handle = setup.finish()?;
        while let Some(step) = input.next_u8() {
            let queue_index = usize::from(step >> 4) % queues.len().max(1);
            match (step & 15, queues.get_mut(queue_index)) {
                (15, _) | (_, None) => break,
                (14, _) => write_config(&handle, input),
                (operation, Some((_, queue))) => {
                    // A request that is empty, or finds the queue full, is dropped.
                    let _ = queue.submit(self.build_request(input)?);
                    queue.kick();
                    if operation >= 10 {
                        // The model gets this request in one batch with the next.
                        continue;
                    }
                }
            }
            self.check_completions(&mut queues)?;
            handle.check()?;
        }
        self.check_completions(&mut queues)
    }

    fn build_request(&self, input: &mut FuzzInput<'_>) -> Result<Request, Error> {
        let mut message = match self.samples.get(input.choose_index(self.samples.len() + 1)) {
            Some(sample) => sample.to_vec(),
            None => vec![0; choose_len(input)],
        };
        input.mutate(&mut message);
        let response = vec![0; choose_len(input)];
        let [readable, writable] = [message, response].map(|bytes| self.split(&bytes, input));
        Ok((
            readable?.map(|buffer| buffer.map(Readable)),
            writable?.map(|buffer| buffer.map(Writable)),
        ))
    }

    /// Copies `bytes` into up to two buffers.
    fn split(&self, bytes: &[u8], input: &mut FuzzInput<'_>) -> Result<[Option<Buffer>; 2], Error> {
        let (front, back) = bytes.split_at(usize::from(input.read_u8()) % bytes.len().max(1));
        let [front, back] = [front, back].map(|part| {
            if part.is_empty() {
                return Ok::<_, Error>(None);
            }
            let mut buffer = Buffer::new(&self.machine.platform(), part.len())?;
            buffer.copy_from_slice(part);
            Ok(Some(buffer))
        });
        Ok([front?, back?])
    }

    /// Steps the device, and passes each completion to the callback.
    fn check_completions(
        &mut self,
        queues: &mut [(QueueIndex, Queue<Request>)],
    ) -> Result<(), Error> {
        self.device.step();
        for &mut (queue, ref mut ring) in queues {
            while let Some(Completion { request: (readable, writable), written }) = ring.pop()? {
                let request = &join_buffers(readable.iter().flatten().map(|buffer| &buffer.0));
                let response = join_buffers(writable.iter().flatten().map(|buffer| &buffer.0));
                let (writable_len, response) = (response.len(), &response[..written.get()?]);
                self.device.with(|model| {
                    (self.check)(ServedRequest { model, queue, request, writable_len, response });
                });
            }
        }
        Ok(())
    }
}

fn join_buffers<'a>(buffers: impl Iterator<Item = &'a Buffer>) -> Vec<u8> {
    buffers.map(|buffer| &**buffer).collect::<Vec<&[u8]>>().concat()
}

fn write_config(device: &virtq::device::Device, input: &mut FuzzInput<'_>) {
    let (offset, value) = (usize::from(input.read_u8()), input.read::<u32>());
    // A write past the end of the configuration is rejected.
    let _ = match input.choose_index(3) {
        0 => device.write_config(Field::new(offset), value as u8),
        1 => device.write_config(Field::new(offset & !1), Le16::new(value as u16)),
        _ => device.write_config(Field::new(offset & !3), Le32::new(value)),
    };
}

/// Returns 0, a length up to 128, or one within 1 of a power of two.
fn choose_len(input: &mut FuzzInput<'_>) -> usize {
    let byte = usize::from(input.read_u8());
    match byte {
        0..32 => 0,
        32..160 => byte - 31,
        _ => (1 << (3 + byte % 10)) + byte % 3 - 1,
    }
}
