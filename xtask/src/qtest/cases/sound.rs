//! A sound device whose periods last a second. QEMU keeps a stream's periods across a reset, and uses them once
//! another driver has set the queues up, so each case ends by starting a second driver.

use anyhow::{Result, ensure};
use virtq::sound::{Format, Params, Sound, Stream};
use virtq::wire::snd::{RXQ, TXQ};
use virtq::{Error, Spin};

use super::Abandon::{self, Cancel, Timeout};
use super::{Case, create_timeout, generate_bytes, poll_then_cancel};
use crate::qemu::machine::Transport;
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("sound/drop-before-start", drop_before_start).only_if(is_supported),
    Case::new("sound/timeout-then-drop", |config| abandon_transfers(config, Timeout))
        .only_if(is_supported),
    Case::new("sound/cancel-then-drop", |config| abandon_transfers(config, Cancel))
        .only_if(is_supported),
];

const SLOW: Params =
    Params { format: Format::S16, rate: 8000, channels: 2, period_len: 32_000, period_count: 4 };
const FAST: Params = Params { period_len: 320, ..SLOW };

/// QEMU's PCI model is modern only, and the driver declines `IN_ORDER`.
fn is_supported(config: &Config) -> bool {
    config.transport != Transport::LegacyPci && !config.in_order
}

fn open_streams(sound: &mut Sound, params: Params) -> Result<[Stream; 2], Error> {
    Ok([sound.control.open(0, params, Spin)?, sound.control.open(1, params, Spin)?])
}

/// Drops the driver after `queue_periods`, while QEMU holds periods in both directions.
fn run_case(
    config: &Config,
    queue_periods: impl FnOnce(&Machine, &mut [Stream; 2]) -> Result<()>,
) -> Result<()> {
    let backend = "-audiodev none,id=audio";
    let machine =
        Machine::start(config, tempfile::tempdir()?, "virtio-sound", "audiodev=audio", backend)?;
    let mut sound = Sound::new(machine.probe()?, machine.ram.clone())?;
    let mut streams = open_streams(&mut sound, SLOW)?;
    queue_periods(&machine, &mut streams)?;
    let count_periods =
        || anyhow::Ok([machine.count_in_flight(TXQ.0)?, machine.count_in_flight(RXQ.0)?]);
    machine.wait_until(|| Ok(!count_periods()?.contains(&0)))?;
    let device = sound.device().clone();
    drop((sound, streams));

    let mut sound = device.recover(Sound::new)?;
    let [mut speaker, mut microphone] = open_streams(&mut sound, FAST)?;
    speaker.write_all(&generate_bytes(1, 640), Spin)?;
    speaker.drain(Spin)?;
    let mut captured = [1; 640];
    microphone.read_exact(&mut captured, Spin)?;
    ensure!(captured == [0; 640], "the back end's silence was captured as {captured:02x?}");
    drop((sound, speaker, microphone, device));
    machine.check_memory()
}

fn drop_before_start(config: &Config) -> Result<()> {
    run_case(config, |machine, streams| {
        for stream in streams {
            let period = machine.create_buffer(&generate_bytes(0, SLOW.period_len as usize))?;
            stream.submit(period).map_err(Error::from)?;
            stream.kick();
        }
        Ok(())
    })
}

fn abandon_transfers(config: &Config, abandon: Abandon) -> Result<()> {
    run_case(config, |_, [speaker, microphone]| {
        let mut frames = generate_bytes(0, 20 * SLOW.period_len as usize);
        speaker.start(Spin).and(microphone.start(Spin))?;
        let results = match abandon {
            Timeout => [
                speaker.write_all(&frames, create_timeout()),
                microphone.read_exact(&mut frames, create_timeout()),
            ],
            Cancel => [
                poll_then_cancel(speaker.write_all_async(&frames)),
                poll_then_cancel(microphone.read_exact_async(&mut frames)),
            ],
        };
        ensure!(
            results == [Err(Error::TimedOut); 2],
            "20 seconds of frames ended with {results:?}"
        );
        Ok(())
    })
}
