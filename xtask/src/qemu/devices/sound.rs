//! Two sound devices. QEMU writes what the first plays to a WAV file. That back end cannot capture, so the second
//! reads a file through ALSA's `file` plugin, which needs no sound card.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Fixture, Log};

/// Frame `n`, from 1, is `n` times this, as in the kernel.
const FRAME_MULTIPLIER: u32 = 0x9e37_79b1;
/// About 10 seconds, of which the kernel reads a fraction.
const INPUT_LEN: usize = 2 << 20;

const ALSA_CONFIG: &str = r#"
pcm.discard { type null }
pcm.input { type file slave.pcm discard file "/dev/null" infile "input.raw" }
"#;

/// The bytes of a WAV header from `fmt ` to `data`: PCM, 2 channels, 48 kHz, 16 bits.
const WAV_FORMAT: &[u8] = b"fmt \x10\0\0\0\x01\0\x02\0\x80\xbb\0\0\0\xee\x02\0\x04\0\x10\0data";

pub struct Audio {
    wav_path: PathBuf,
    capture_properties: [String; 1],
}

fn generate_signal(len: usize) -> Vec<u8> {
    (1_u32..)
        .flat_map(|index| index.wrapping_mul(FRAME_MULTIPLIER).to_le_bytes())
        .take(len)
        .collect()
}

impl Audio {
    pub fn new(directory: &Path, qemu: &mut Command) -> Result<Self> {
        fs::write(directory.join("input.raw"), generate_signal(INPUT_LEN))?;
        fs::write(directory.join("alsa.conf"), ALSA_CONFIG)?;
        qemu.env("ALSA_CONFIG_PATH", directory.join("alsa.conf"));
        // With the stream's own rate, QEMU does not resample.
        qemu.args(["-audiodev", "wav,id=speaker,path=output.wav,out.frequency=48000"]);
        qemu.arg("-audiodev").arg(
            "alsa,id=microphone,in.dev=input,in.try-poll=off,in.frequency=48000,out.dev=discard,out.try-poll=off",
        );
        let capture_properties = ["audiodev=microphone,streams=2,jacks=1,chmaps=1".into()];
        Ok(Self { wav_path: directory.join("output.wav"), capture_properties })
    }
}

impl Fixture for Audio {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-sound", "audiodev=speaker,streams=1,jacks=1,chmaps=1")
    }

    fn list_further_devices(&self) -> &[String] {
        &self.capture_properties
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let wav = fs::read(&self.wav_path)?;
        let (header, samples) = wav.split_at_checked(44).context("the WAV file has no header")?;
        ensure!(&header[12..40] == WAV_FORMAT, "the WAV header is {header:02x?}");
        let played_len: usize = log.get_value("bytes played")?.parse()?;
        ensure!(
            samples.len() >= played_len,
            "the WAV file has {} of {played_len} bytes",
            samples.len()
        );
        let mut expected = generate_signal(played_len);
        expected.resize(samples.len(), 0);
        let mismatch =
            samples.iter().zip(&expected).position(|(actual, expected)| actual != expected);
        ensure!(
            mismatch.is_none(),
            "the WAV file differs from the samples at {mismatch:?} of {played_len} bytes"
        );
        // The kernel has compared these bytes.
        ensure!(log.get_value("bytes captured")? != "0", "the kernel captured nothing");
        Ok(vec!["WAV file".into(), "capture".into()])
    }
}
