//! Decoding a fuzzer's bytes.

use arbitrary::{Arbitrary, Unstructured};
use virtq::wire::{Features, QueueSize};

use crate::{Interface, Model};

/// A fuzzer's bytes, decoded by the [`arbitrary`] crate.
///
/// An input means the same on every host, and reads as zeroes past its end.
///
/// ```
/// use virtq_emu::fuzz::FuzzInput;
///
/// let mut input = FuzzInput::new(&[1, 7, 0, 1]);
/// assert_eq!(input.choose(&[512, 4096]), 4096);
/// assert_eq!(input.next_operation::<(u16, bool)>(), Some((7, true)));
/// assert_eq!((input.next_u8(), input.read_u8()), (None, 0));
/// ```
#[derive(Debug)]
pub struct FuzzInput<'a>(Unstructured<'a>);

impl<'a> FuzzInput<'a> {
    /// The smallest queue that [`choose_model`](Self::choose_model) selects.
    pub const MIN_QUEUE_SIZE: u16 = 4;

    /// Starts at the first of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    /// The bytes that have not been read.
    pub fn remaining(&self) -> &'a [u8] {
        self.0.peek_bytes(self.0.len()).unwrap_or_default()
    }

    /// Removes up to `len` bytes from the front, as an input of their own.
    pub fn split_off(&mut self, len: usize) -> Self {
        Self::new(self.0.bytes(len.min(self.0.len())).unwrap_or_default())
    }

    /// Reads the next byte, or returns `None` at the end of the input.
    pub fn next_u8(&mut self) -> Option<u8> {
        self.next_operation()
    }

    /// Reads a `T`, or returns `None` at the end of the input or if `T` rejects the bytes.
    pub fn next_operation<T: Arbitrary<'a>>(&mut self) -> Option<T> {
        if self.0.is_empty() { None } else { self.0.arbitrary().ok() }
    }

    /// Reads a `T`, even past the end of the input.
    ///
    /// # Panics
    ///
    /// If `T` rejects the bytes. Integers, `bool` and types derived from them never do.
    #[track_caller]
    pub fn read<T: Arbitrary<'a>>(&mut self) -> T {
        self.0.arbitrary().expect("the type accepts any bytes")
    }

    /// Reads one byte, even past the end of the input.
    pub fn read_u8(&mut self) -> u8 {
        self.read()
    }

    /// Reads an index below `len`.
    ///
    /// # Panics
    ///
    /// If `len` is 0.
    #[track_caller]
    pub fn choose_index(&mut self, len: usize) -> usize {
        self.0.choose_index(len).expect("len is not 0")
    }

    /// Returns one of `choices`.
    ///
    /// # Panics
    ///
    /// If `choices` is empty.
    #[track_caller]
    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.choose_index(choices.len())]
    }

    /// Returns a value that tests a bounds check on `value`: a neighbour, one with a bit flipped, one
    /// near 0 or `u64::MAX`, or any 32 bits.
    pub fn perturb(&mut self, value: u64) -> u64 {
        let byte = self.read_u8();
        let low_bits = u64::from(byte & 0x3f);
        match byte >> 6 {
            0 => value.wrapping_add(low_bits).wrapping_sub(32),
            1 => value ^ 1 << low_bits,
            2 => low_bits,
            _ if low_bits < 48 => !low_bits,
            _ => self.read::<u32>().into(),
        }
    }

    /// Returns any ring format, legacy included, with any of the ring features that it allows.
    pub fn choose_ring_features(&mut self) -> Features {
        let byte = self.read_u8();
        let mut features = Features::empty();
        features.set(Features::INDIRECT_DESC, byte & 1 != 0);
        features.set(Features::EVENT_IDX, byte & 2 != 0);
        if byte < 0xe0 {
            features |= Features::VERSION_1;
            features.set(Features::RING_PACKED, byte & 4 != 0);
            features.set(Features::IN_ORDER, byte & 8 != 0);
            features.set(Features::NOTIFICATION_DATA, byte & 16 != 0);
        }
        features
    }

    /// Returns a model on `interface` with any ring features, and with small queues that soon fill and
    /// wrap: 1, 2 or 4 times `min_queue_size`, which is rounded up to a power of two from 4 to 32768.
    pub fn choose_model(&mut self, interface: Interface, min_queue_size: u16) -> Model {
        let ring_features = Features::INDIRECT_DESC
            | Features::EVENT_IDX
            | Features::RING_PACKED
            | Features::IN_ORDER
            | Features::NOTIFICATION_DATA;
        let min_size =
            min_queue_size.clamp(Self::MIN_QUEUE_SIZE, QueueSize::MAX.get()).next_power_of_two();
        let size = QueueSize::new(min_size.saturating_mul(self.choose(&[1, 2, 4])))
            .unwrap_or(QueueSize::MAX);
        let withheld = ring_features - self.choose_ring_features();
        Model::new(interface).without(withheld).max_queue_size(size)
    }

    /// Applies up to three mutations to `message`: to a byte, a 32-bit field or a run of bytes near
    /// either end, or to its length. An exhausted input applies none.
    pub fn mutate(&mut self, message: &mut Vec<u8>) {
        for _ in 0..self.choose_index(4) {
            let (kind, distance) = (self.read_u8(), usize::from(self.read_u8()));
            let (len, distance) = (message.len(), distance % message.len().max(1));
            let offset = if kind & 8 == 0 { distance } else { len.saturating_sub(distance + 1) };
            let run_len = usize::from(kind >> 4) + 1;
            match (kind & 7, &mut message[offset..]) {
                (0, [byte, ..]) => *byte = self.read(),
                (1, _) => {
                    if let Some(field) = message[offset & !3..].first_chunk_mut() {
                        let value = self.perturb(u32::from_le_bytes(*field).into());
                        *field = (value as u32).to_le_bytes();
                    }
                }
                // Most wrong bounds checks are off by one.
                (2 | 3, [byte, ..]) => {
                    *byte = byte.wrapping_add_signed(self.choose(&[1, -1, 2, -2]));
                }
                (4, [byte, ..]) => *byte = self.choose(&[0, 1, 4, 8, 16, 0x7f, 0x80, 0xff]),
                (5, tail) => tail.iter_mut().take(run_len).for_each(|byte| *byte = self.read()),
                (6, _) => message.truncate(offset),
                _ => message.extend((0..run_len).map(|_| self.read_u8())),
            }
        }
    }
}
