//! Displays of several sizes. Each must prefer its size, and list the modes that `edid-decode` finds in its EDID.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Fixture, Log};
use crate::tools::output;

/// The last two are too large for a detailed timing, by pixel clock and by width, so QEMU uses DisplayID.
const SIZES: [(u32, u32); 4] = [(701, 403), (2560, 1440), (3840, 2160), (7680, 4320)];

pub struct Monitors {
    directory: PathBuf,
    properties: [String; SIZES.len()],
}

impl Monitors {
    pub fn new(directory: &Path) -> Self {
        let properties = SIZES.map(|(width, height)| format!("xres={width},yres={height}"));
        Self { directory: directory.into(), properties }
    }

    /// Returns the modes that `edid-decode` finds, formatted as `virtq::gpu::Mode` is.
    fn decode_modes(&self, edid: &str) -> Result<BTreeSet<String>> {
        let path = self.directory.join("edid");
        fs::write(&path, serde_json::from_str::<Vec<u8>>(edid)?)?;
        let report = output(Command::new("edid-decode").arg("--skip-hex-dump").arg(path))?;
        let timings = report.split_whitespace().tuple_windows().filter_map(|(size, rate, unit)| {
            let rate: f64 = rate.parse().ok().filter(|_| unit == "Hz" && size.contains('x'))?;
            Some(format!("{size}@{}", rate.round()))
        });
        Ok(timings.collect())
    }
}

impl Fixture for Monitors {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-gpu", &self.properties[0])
    }

    fn list_further_devices(&self) -> &[String] {
        &self.properties[1..]
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let preferred = BTreeSet::from_iter(log.get_values("preferred mode").map(String::from));
        let expected = BTreeSet::from(SIZES.map(|(width, height)| format!("{width}x{height}@75")));
        ensure!(
            preferred == expected,
            "the preferred modes are {preferred:?}, expected {expected:?}"
        );
        for (edid, modes) in log.get_values("edid").zip_eq(log.get_values("modes")) {
            let actual = BTreeSet::from_iter(modes.split_whitespace().map(String::from));
            let expected = self.decode_modes(edid)?;
            ensure!(actual == expected, "the modes are {actual:?}; edid-decode finds {expected:?}");
        }
        Ok(vec![format!("{} sizes up to 7680x4320", SIZES.len())])
    }
}
