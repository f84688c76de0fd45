//! A source of bytes (§5.4): the host's, or those that a test chooses, which are not for keys.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};

use virtq::wire::{DeviceType, QueueIndex};

use super::{Device, Queues};
use crate::queue::{Chain, Outcome};
use crate::{Violation, rules};

/// An entropy device. However its bytes are cut into answers, they come in the same order.
///
/// ```
/// use virtq::{Rng, Spin};
/// use virtq_emu::{Machine, RngDevice};
///
/// let machine = Machine::new();
/// let device = machine.attach_mmio(RngDevice::scripted(*b"chosen").with_answer_limit(4));
/// let mut rng = Rng::new(device.transport(), machine.platform())?;
/// let mut bytes = [0; 6];
/// assert_eq!(rng.read(&mut bytes, Spin)?, 4);
/// rng.fill(&mut bytes[4..], Spin)?;
/// assert_eq!(&bytes, b"chosen");
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct RngDevice {
    script: VecDeque<u8>,
    /// What follows the script.
    generator: Option<Generator>,
    generated: VecDeque<u8>,
    most: usize,
    given: u64,
}

#[derive(Debug)]
enum Generator {
    Seeded(fastrand::Rng),
    Host(File),
}

impl Generator {
    /// Adds at least `len` bytes to `bytes`, unless the host fails.
    fn generate(&mut self, len: usize, bytes: &mut VecDeque<u8>) {
        match self {
            // Whole words, so that the stream is the same on every host, however it is read.
            Self::Seeded(random) => {
                let words: Vec<_> =
                    (0..len.div_ceil(8)).map(|_| random.u64(..).to_le_bytes()).collect();
                bytes.extend(words.as_flattened());
            }
            // A short answer is the only way to tell the driver.
            Self::Host(file) => drop(io::copy(&mut file.take(len as u64), bytes)),
        }
    }
}

impl RngDevice {
    /// Gives the host's own random bytes, for a guest that will make keys of them.
    pub fn from_host() -> io::Result<Self> {
        let generator = Generator::Host(File::open("/dev/urandom")?);
        Ok(Self { generator: Some(generator), ..Self::scripted([]) })
    }

    /// Gives an endless stream, which `seed` fixes.
    pub fn seeded(seed: u64) -> Self {
        let generator = Generator::Seeded(fastrand::Rng::with_seed(seed));
        Self { generator: Some(generator), ..Self::scripted([]) }
    }

    /// Gives `bytes`, and then leaves requests waiting until it is [fed](Self::feed).
    pub fn scripted(bytes: impl Into<Vec<u8>>) -> Self {
        let (script, generated) = (bytes.into().into(), VecDeque::new());
        Self { script, generator: None, generated, most: 64 << 10, given: 0 }
    }

    /// Puts at most `bytes` in an answer, in place of 64 KiB. The standard forbids 0, which is for
    /// testing how a driver takes it.
    #[must_use]
    pub fn with_answer_limit(mut self, bytes: u16) -> Self {
        self.most = bytes.into();
        self
    }

    /// Adds to the script, which comes before any seeded bytes.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.script.extend(bytes);
    }

    /// How many bytes drivers have been given.
    pub fn given(&self) -> u64 {
        self.given
    }

    fn answer(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if readable != 0 || writable == 0 {
            let fact = format!("a request has {readable} readable and {writable} writable bytes");
            return Err(Violation::new(rules::RNG_REQUEST, fact)
                .with_hint("set WRITE on every descriptor, and leave room for at least a byte"));
        }
        if self.script.is_empty() && self.generator.is_none() {
            return Ok(Outcome::Later);
        }
        let len = writable.min(self.most as u64) as usize;
        let mut given = pour(&mut self.script, len, chain);
        if let Some(generator) = &mut self.generator {
            let lacking = (len - given).saturating_sub(self.generated.len());
            generator.generate(lacking, &mut self.generated);
            given += pour(&mut self.generated, len - given, chain);
        }
        self.given += given as u64;
        Ok(Outcome::Done)
    }
}

/// Moves up to `most` bytes into the reply, and says how many.
fn pour(bytes: &mut VecDeque<u8>, most: usize, chain: &mut Chain<'_>) -> usize {
    let len = most.min(bytes.len());
    let (front, back) = bytes.as_slices();
    let from_front = chain.writer.write(&front[..len.min(front.len())]);
    chain.writer.write(&back[..len - from_front]);
    bytes.drain(..len).len()
}

impl Device for RngDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::ENTROPY
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(QueueIndex(0), |chain| self.answer(chain))
    }
}
