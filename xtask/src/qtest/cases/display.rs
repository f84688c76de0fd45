//! Framebuffers that are written outside the driver, compared with QEMU's `screendump`.

use std::alloc::Layout;
use std::fs;
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use virtq::dma::{Bounce, PAGE_SIZE, RawSpan, Usage};
use virtq::gpu::{Scanout, Size};
use virtq::{Gpu, Platform, Spin};

use super::{Case, generate_bytes};
use crate::qemu::machine::Transport;
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("display/exported-framebuffer", |config| show_exported(config, false))
        .only_if(has_display),
    Case::new("display/bounced-framebuffer", |config| show_exported(config, true))
        .only_if(has_display),
    Case::new("display/scattered-framebuffer", show_scattered).only_if(has_display),
];

const MAIN: Scanout = Scanout(0);
/// Rows cross pages, and the last page is partly used.
const SIZE: Size = Size::new(500, 301);
const BYTE_LEN: usize = (SIZE.width * SIZE.height * 4) as usize;
const PAGE_COUNT: usize = BYTE_LEN.div_ceil(PAGE_SIZE);

/// QEMU's PCI model of this device is modern only.
fn has_display(config: &Config) -> bool {
    config.transport != Transport::LegacyPci
}

fn start_machine(config: &Config) -> Result<Machine> {
    let properties = format!("xres={},yres={}", SIZE.width, SIZE.height);
    Machine::start(config, tempfile::tempdir()?, "virtio-gpu", &properties, "")
}

/// Twice: writes an image to `pages`, flushes, and compares QEMU's screen with it.
fn write_and_compare(machine: &Machine, gpu: &mut Gpu, pages: &[NonNull<u8>]) -> Result<()> {
    for seed in 0..2 {
        let image = generate_bytes(seed, BYTE_LEN);
        for (page, bytes) in pages.iter().zip(image.chunks(PAGE_SIZE)) {
            // SAFETY: the page is allocated, and no flush is in progress.
            unsafe { page.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        gpu.flush(Spin)?;
        machine.monitor.execute("screendump", json!({ "filename": "screen.ppm" }))?;
        let mut expected = format!("P6\n{} {}\n255\n", SIZE.width, SIZE.height).into_bytes();
        expected.extend(
            image.as_chunks().0.iter().flat_map(|&[blue, green, red, _]| [red, green, blue]),
        );
        let screen = fs::read(machine.directory().join("screen.ppm"))?;
        ensure!(screen == expected, "the screen differs from image {seed}");
    }
    Ok(())
}

fn show_exported(config: &Config, is_bounced: bool) -> Result<()> {
    let machine = start_machine(config)?;
    let mut gpu = match is_bounced {
        true => Gpu::new(machine.probe()?, Bounce(machine.ram.clone())),
        false => Gpu::new(machine.probe()?, machine.ram.clone()),
    }?;
    let framebuffer = gpu.fit_framebuffer(MAIN, Spin)?;
    let start = framebuffer.as_ptr().cast::<u8>();
    let expected = machine.ram.translate_page(start.addr().get()).filter(|_| !is_bounced);
    let address = framebuffer.physical_address();
    ensure!(address == expected.map(|page| page.get()), "its physical address is {address:x?}");
    // SAFETY: the framebuffer has these pages.
    let pages =
        Vec::from_iter((0..PAGE_COUNT).map(|index| unsafe { start.add(index * PAGE_SIZE) }));
    write_and_compare(&machine, &mut gpu, &pages)?;

    // A mapping may still be written after the driver is gone.
    drop(gpu);
    // SAFETY: the handle keeps the pages allocated.
    unsafe { start.write_bytes(0, framebuffer.byte_len()) };
    drop(framebuffer);
    machine.check_memory()
}

fn show_scattered(config: &Config) -> Result<()> {
    let machine = start_machine(config)?;
    let mut gpu = Gpu::new(machine.probe()?, machine.ram.clone())?;
    let layout = Layout::from_size_align(PAGE_SIZE, PAGE_SIZE)?;
    let pages = (0..PAGE_COUNT).map(|_| machine.ram.alloc_shared(layout, Usage::Buffer));
    let mut pages: Vec<_> = pages.collect::<Option<_>>().context("guest RAM is full")?;
    fastrand::Rng::with_seed(0).shuffle(&mut pages);
    // SAFETY: the pages are freed only after the flush that follows `turn_off`.
    let spans = pages.iter().map(|page| unsafe { RawSpan::new(page.address, PAGE_SIZE as u32) });
    gpu.import_framebuffer(MAIN, SIZE, spans)?;
    write_and_compare(&machine, &mut gpu, &Vec::from_iter(pages.iter().map(|page| page.pointer)))?;

    gpu.turn_off(MAIN)?;
    gpu.flush(Spin)?;
    // SAFETY: each was allocated with this layout, and the driver has dropped its span.
    pages
        .into_iter()
        .for_each(|page| unsafe { machine.ram.free_shared(page, layout, Usage::Buffer) });
    drop(gpu);
    machine.check_memory()
}
