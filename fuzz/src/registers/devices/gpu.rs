//! The GPU driver and the GPU device.

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::gpu::{Edid, Pixel, Point, Rect, Scanout, Size};
use virtq::wire::gpu::{CONTROLQ, Header};
use virtq::{Error, Gpu, GpuError, Options, Platform, Transport};
use virtq_emu::fuzz::{FuzzInput, ServedRequest};
use virtq_emu::{GpuDevice, Machine};

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

const HOST_MEMORY_LIMIT: u32 = 96 << 10;
const MONITORS: [Size; 2] = [Size::new(20, 16), Size::new(16, 17)];

#[derive(Arbitrary, Clone, Copy)]
pub struct GpuTarget;

#[derive(Arbitrary)]
enum Operation {
    Fit,
    TryFit,
    SetSize { width: u8 },
    Fill,
    TurnOff,
    ShowCursor,
    MoveCursor,
    HideCursor,
    HasChanged,
    TryFlush,
    FlushAsync,
    Flush,
    Edid,
    TryEdid,
}

impl DeviceTarget for GpuTarget {
    type Model = GpuDevice;
    type Driver = Gpu;

    fn new_model(self) -> GpuDevice {
        let [first, second] = MONITORS;
        GpuDevice::new(first.width, first.height)
            .with_monitor(second.width, second.height)
            .with_memory_limit(HOST_MEMORY_LIMIT)
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Gpu, Error> {
        Gpu::with_options(transport, platform, options)
    }

    fn get_device(gpu: &Gpu) -> &Device {
        gpu.device()
    }

    fn run_operations(
        self,
        mut gpu: Gpu,
        context: &DriverContext<'_, GpuDevice>,
        input: &mut FuzzInput<'_>,
    ) {
        while let Some((operation, is_second)) = input.next_operation::<(_, bool)>() {
            let scanout = Scanout(is_second.into());
            let result = match operation {
                Operation::Fit => gpu.fit(scanout, context.timeout()).map(drop),
                Operation::TryFit => gpu.try_fit(scanout).map(drop),
                Operation::SetSize { width } => {
                    let size = Size::new(u32::from(width % 8) + 1, 3);
                    gpu.set_size(scanout, size).map(|canvas| assert_eq!(canvas.size(), size))
                }
                Operation::Fill => gpu.canvas(scanout).map(|mut canvas| {
                    let [x, y, width, height] = [(); 4].map(|()| input.perturb(4) as u32);
                    canvas.fill(Rect::new(x, y, width, height), Pixel::rgb(1, 0, 0));
                    assert!(canvas.damage().is_within(canvas.size()), "damage exceeds the canvas");
                }),
                Operation::TurnOff => gpu.turn_off(scanout),
                Operation::ShowCursor => gpu
                    .show_cursor(scanout, Point::default())
                    .map(|mut canvas| canvas.set(1, 1, Pixel::default())),
                Operation::MoveCursor => {
                    gpu.move_cursor(scanout, Point::new(input.perturb(0) as i32, 0))
                }
                Operation::Edid => {
                    let bytes = gpu.edid(scanout, context.timeout()).map(|edid| {
                        let size = edid.preferred_mode().map(|mode| mode.size);
                        context.expect(
                            size == Some(MONITORS[usize::from(is_second)]),
                            "the EDID prefers another size",
                        );
                        edid.as_bytes().to_vec()
                    });
                    bytes.map(|bytes| parse_mutated_edid(bytes, input))
                }
                Operation::TryEdid => gpu.try_edid(scanout).map(drop),
                Operation::HideCursor => gpu.hide_cursor(scanout),
                Operation::HasChanged => gpu.has_changed().map(drop),
                Operation::TryFlush => gpu.try_flush().map(drop),
                Operation::FlushAsync => context.poll_once(gpu.flush_async()).map(drop),
                Operation::Flush => gpu.flush(context.timeout()).map(|()| {
                    let error = gpu.canvas(scanout).err();
                    assert_ne!(error, Some(GpuError::Busy.into()), "busy after a flush");
                }),
            };
            if !matches!(result, Err(Error::Gpu(GpuError::Busy | GpuError::NoFrame(_)))) {
                context.check(result);
            }
        }
    }

    /// Each command, for a 4×4 resource and for one of a cursor's size.
    fn sample_requests(self) -> Vec<Vec<u8>> {
        let backing = Machine::DEFAULT_RAM.0.offset(1 << 20).get();
        let (low, high) = (backing as u32, (backing >> 32) as u32);
        let mut samples = vec![encode_command(Header::GET_DISPLAY_INFO, &[])];
        for (id, side) in [(1, 4), (2, 64)] {
            let entries = [id, 2, low, high, 7, 0, low + 7, high, 4 * side * side - 7, 0];
            samples.extend([
                encode_command(Header::RESOURCE_CREATE_2D, &[id, 1, side, side]),
                encode_command(Header::RESOURCE_ATTACH_BACKING, &entries),
                encode_command(Header::TRANSFER_TO_HOST_2D, &[0, 0, side, side, 0, 0, id, 0]),
                encode_command(Header::SET_SCANOUT, &[1, 1, side - 1, side - 1, id - 1, id]),
                encode_command(Header::RESOURCE_FLUSH, &[0, 0, side, side, id, 0]),
                encode_command(Header::RESOURCE_DETACH_BACKING, &[id, 0]),
                encode_command(Header::RESOURCE_UNREF, &[id, 0]),
                encode_command(Header::UPDATE_CURSOR, &[0, 0, 0, 0, id, 0, 0, 0]),
                encode_command(Header::MOVE_CURSOR, &[0; 8]),
            ]);
        }
        samples.push(encode_command(Header::GET_EDID, &[1, 0]));
        samples
    }

    fn request_checker() -> impl FnMut(ServedRequest<'_, GpuDevice>) {
        |served| {
            if served.queue == CONTROLQ && served.writable_len >= size_of::<Header>() {
                let has_response_type = matches!(served.response, [0..=5, 0x11 | 0x12, 0, 0, ..]);
                assert!(has_response_type, "no response type in {served:?}");
            }
            let screens = [0, 1].into_iter().filter_map(|id| served.model.screen(Scanout(id)));
            let len: usize = screens.map(|screen| size_of_val(screen.pixels())).sum();
            assert!(len <= HOST_MEMORY_LIMIT as usize, "the screens take {len} bytes");
        }
    }
}

/// Writes runs of input bytes over an EDID and repairs its checksums, which would reject most mutated responses
/// before the parser of modes sees them.
fn parse_mutated_edid(mut bytes: Vec<u8>, input: &mut FuzzInput<'_>) {
    for _ in 0..input.choose_index(4) {
        let (offset, len) = (input.choose_index(bytes.len()), input.choose_index(24));
        bytes.iter_mut().skip(offset).take(len).for_each(|byte| *byte = input.read_u8());
    }
    for block in bytes.as_chunks_mut::<128>().0 {
        block[127] = block[..127].iter().fold(0_u8, |sum, &byte| sum.wrapping_sub(byte));
    }
    let Ok(edid) = Edid::parse(&bytes) else { return };
    assert!(
        edid.modes().all(|mode| mode.size.width != 0 && mode.size.height != 0),
        "a mode is empty"
    );
    let is_listed = |preferred| edid.modes().any(|mode| mode == preferred);
    assert!(edid.preferred_mode().is_none_or(is_listed), "the preferred mode is not listed");
}

fn encode_command(command_type: u32, body: &[u32]) -> Vec<u8> {
    [command_type, 0, 0, 0, 0, 0].iter().chain(body).flat_map(|word| word.to_le_bytes()).collect()
}
