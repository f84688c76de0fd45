//! A display with two outputs. Each `screendump` must equal the same scene drawn here, with none of
//! `virtq`. A VNC client gets the cursor's image, which a dump leaves out, and resizes the window.

#[path = "../../../../examples/kernel/src/checks/scene.rs"]
mod scene;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use itertools::Itertools;
use serde_json::json;

use super::vnc::VncClient;
use super::{Fixture, Guest, Log};
use crate::tools::root;

const STEPS: [&str; 7] =
    ["picture", "badge", "outline", "cursor", "waiting for a resize", "resized", "second"];

/// An odd width, so that no row is aligned by luck.
const RESIZED: [u16; 2] = [701, 403];

pub struct Monitor {
    directory: PathBuf,
    expected: Picture,
    vnc_client: Option<VncClient>,
}

impl Monitor {
    pub fn new(directory: &Path, qemu: &mut Command) -> Self {
        qemu.args(["-vnc", "unix:vnc", "-D", "trace"]);
        for event in ["update_cursor", "cmd_res_flush", "cmd_res_unref"] {
            qemu.args(["-trace", &format!("virtio_gpu_{event}")]);
        }
        Self { directory: directory.into(), expected: Picture::new(640, 360), vnc_client: None }
    }

    fn compare(&self, head: u8, guest: &mut Guest) -> Result<()> {
        guest.execute(
            "screendump",
            json!({"filename": "screen.ppm", "device": "gpu", "head": head}),
        )?;
        let (dump, Size { width, height }) =
            (fs::read(self.directory.join("screen.ppm"))?, self.expected.size);
        let actual = dump.strip_prefix(format!("P6\n{width} {height}\n255\n").as_bytes());
        let actual = actual.with_context(|| format!("the screen is not {width}x{height}"))?;
        // QEMU pads each row to whole words, though the format does not.
        let rows = actual.chunks((actual.len() / height as usize).max(1));
        let pixels = rows.flat_map(|row| row.as_chunks().0.iter().take(width as usize));
        self.expected.compare(pixels.map(|&[r, g, b]| Some(Rgb888::new(r, g, b))).collect())
    }

    fn compare_cursor(&mut self) -> Result<()> {
        let cursor = self
            .vnc_client
            .insert(VncClient::connect(&self.directory.join("vnc"))?)
            .read_cursor()?;
        ensure!(cursor.hot_spot == scene::HOT_SPOT, "the hot spot is {}", cursor.hot_spot);
        let mut expected = Picture::new(64, 64);
        scene::arrow(&mut expected);
        expected.compare(cursor.pixels)
    }
}

impl Fixture for Monitor {
    fn get_device_arguments(&self) -> (&str, &str) {
        // The kernel runs other checks on a display that has EDID.
        ("virtio-gpu", "id=gpu,xres=640,yres=360,max_outputs=2,edid=off")
    }

    fn handle_line(&mut self, name: &str, step: &str, guest: &mut Guest) -> Result<()> {
        let [width, height] = RESIZED;
        match (name, step) {
            ("screen", "picture") => scene::picture(&mut self.expected),
            ("screen", "badge") => {
                scene::badge(&mut self.expected);
                if env::var_os("VIRTQ_BLESS").is_some() {
                    let path = root().join("docs/display.png");
                    guest.execute("screendump", json!({"filename": path, "format": "png"}))?;
                }
            }
            ("screen", "outline") => scene::outline(&mut self.expected),
            ("screen", "cursor") => self.compare_cursor().context("the cursor is wrong")?,
            ("screen", "waiting for a resize") => {
                return self
                    .vnc_client
                    .as_mut()
                    .context("no cursor came first")?
                    .resize(width, height);
            }
            ("screen", "resized") => self.expected = Picture::of_scene(width.into(), height.into()),
            ("screen", "second") => self.expected = Picture::of_scene(200, 100),
            _ => return Ok(()),
        }
        self.compare((step == "second").into(), guest)
            .with_context(|| format!("`{step}` is wrong"))?;
        guest.resume()
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        ensure!(log.get_values("screen").eq(STEPS), "the kernel should show {STEPS:?}");
        ensure!(log.get_value("scanouts")? == "2", "the kernel should find two scanouts");

        // Nothing else tells where the cursor is, or how much of the screen was redrawn.
        let trace = fs::read_to_string(self.directory.join("trace"))?;
        let events = |name| trace.lines().filter_map(move |line| Some(line.split_once(name)?.1));
        let cursor = events("update_cursor scanout 0, ").collect_vec();
        let moves = [
            "x 300, y 200, update, res 0x1",
            "x 310, y 190, move, res 0x1",
            "x 310, y 190, update, res 0x0",
        ];
        ensure!(cursor == moves, "the cursor's commands were {cursor:?}");
        let (Point { x, y }, Size { width, height }) = (scene::BADGE.top_left, scene::BADGE.size);
        let second = events("res_flush ").nth(1).unwrap_or_default();
        ensure!(
            second.ends_with(&format!("w {width}, h {height}, x {x}, y {y}")),
            "the badge's flush was {second}"
        );
        ensure!(events("res_unref ").count() == 2, "QEMU should see two frames destroyed");
        Ok(["screendumps", "partial flush", "cursor", "resize", "2 outputs"].map(Into::into).into())
    }
}

/// It has only `draw_iter`, so the library does every fill a pixel at a time.
struct Picture {
    size: Size,
    /// `None` where nothing was drawn.
    pixels: Vec<Option<Rgb888>>,
}

impl Picture {
    fn new(width: u32, height: u32) -> Self {
        Self { size: Size::new(width, height), pixels: vec![None; (width * height) as usize] }
    }

    fn of_scene(width: u32, height: u32) -> Self {
        let mut picture = Self::new(width, height);
        scene::picture(&mut picture);
        picture
    }

    fn compare(&self, actual: Vec<Option<Rgb888>>) -> Result<()> {
        ensure!(actual.len() == self.pixels.len(), "it has {} pixels", actual.len());
        for (number, (actual, &expected)) in (0..).zip(actual.into_iter().zip(&self.pixels)) {
            if actual != expected {
                let (x, y) = (number % self.size.width, number / self.size.width);
                bail!("the pixel at ({x}, {y}) is {actual:?}, and should be {expected:?}");
            }
        }
        Ok(())
    }
}

impl OriginDimensions for Picture {
    fn size(&self) -> Size {
        self.size
    }
}

impl DrawTarget for Picture {
    type Color = Rgb888;
    type Error = !;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(&mut self, pixels: I) -> Result<(), !> {
        let (width, height) = (self.size.width as i32, self.size.height as i32);
        for Pixel(Point { x, y }, color) in pixels {
            if 0 <= x && x < width && 0 <= y && y < height {
                self.pixels[(y * width + x) as usize] = Some(color);
            }
        }
        Ok(())
    }
}
