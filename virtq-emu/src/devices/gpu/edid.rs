//! The EDID of a monitor.

use virtq::wire::gpu::Size;

const REFRESH_HZ: u64 = 60;
/// The blanking interval, in pixels and in lines.
const BLANKING: [u32; 2] = [160, 40];

/// A base block and a DisplayID extension. A `preferred` size is in a detailed timing if it fits one, and otherwise
/// in the extension, as in QEMU. The other modes are 640x480, 800x600, 1024x768 and 1920x1080.
pub(super) fn generate(preferred: Option<Size>) -> [[u8; 128]; 2] {
    let [mut base, mut extension] = [[0; 128]; 2];
    base[..10].copy_from_slice(b"\0\xff\xff\xff\xff\xff\xff\0\x5a\x51");
    // Version 1.4, digital input, and the established timings.
    (base[18], base[19], base[20], base[35], base[36]) = (1, 4, 0x80, 0x21, 0x08);
    // One standard timing.
    base[38..54].fill(1);
    base[38..40].copy_from_slice(&[(1920 / 8 - 31) as u8, 0xc0]);
    // Dummy descriptors, and one extension.
    (54..126).step_by(18).for_each(|offset| base[offset + 3] = 0x10);
    base[126] = 1;
    extension[..4].copy_from_slice(&[0x70, 0x13, 0, 3]);

    let is_valid =
        |size: &Size| [size.width, size.height].iter().all(|len| (1..=1 << 16).contains(len));
    if let Some(Size { width, height }) = preferred.filter(is_valid) {
        let pixel_count = u64::from(width + BLANKING[0]) * u64::from(height + BLANKING[1]);
        // In units of 10 kHz.
        let clock = (pixel_count * REFRESH_HZ).div_ceil(10_000).min(1 << 24) as u32;
        let axes = [(width, BLANKING[0]), (height, BLANKING[1])];
        if width.max(height) < 1 << 12 && clock < 1 << 16 {
            base[54..56].copy_from_slice(&clock.to_le_bytes()[..2]);
            let fields =
                axes.map(|(active, blank)| [active as u8, blank as u8, (active >> 8 << 4) as u8]);
            base[56..62].copy_from_slice(fields.as_flattened());
        } else {
            // A type I timing with the preferred bit. Each value is stored less 1.
            (extension[2], extension[5], extension[7]) = (23, 0x03, 20);
            extension[8..12].copy_from_slice(&((clock - 1) | 1 << 31).to_le_bytes());
            let fields = axes.map(|(active, blank)| {
                [active - 1, blank - 1, 0, 0].map(|value| (value as u16).to_le_bytes())
            });
            extension[12..28].copy_from_slice(fields.as_flattened().as_flattened());
        }
    }
    let section_end = 6 + usize::from(extension[2]);
    write_checksum(&mut extension[1..section_end]);
    [base, extension].map(|mut block| {
        write_checksum(&mut block);
        block
    })
}

/// Sets the last byte, which is 0, so that the sum is 0.
fn write_checksum(bytes: &mut [u8]) {
    bytes[bytes.len() - 1] = bytes.iter().fold(0_u8, |sum, &byte| sum.wrapping_sub(byte));
}
