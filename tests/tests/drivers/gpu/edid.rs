//! EDID: the request, and the modes in each kind of timing.

use virtq::gpu::{Edid, Scanout};
use virtq::wire::gpu::{EDID, Header};
use virtq::{DeviceType, Error, Gpu, GpuError, Options};
use virtq_emu::GpuDevice;
use virtq_tests::{Fixture, default_timeout, for_each_model, missing_features, random_bytes};

const MAIN: Scanout = Scanout(0);

/// An offset, and the bytes there.
type Field<'a> = (usize, &'a [u8]);

/// CTA-861's timings for 1920x1080 at 60 Hz, progressive and interlaced.
const PROGRESSIVE: &[u8] = b"\x02\x3a\x80\x18\x71\x38\x2d\x40\x58\x2c\x45\0\0\0\0\0\0\x1e";
const INTERLACED: &[u8] = b"\x01\x1d\x80\x18\x71\x1c\x16\x20\x58\x2c\x25\0\0\0\0\0\0\x9e";

fn open_gpu(fixture: &Fixture<GpuDevice>) -> Gpu {
    let gpu = Gpu::new(fixture.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(gpu.device());
    gpu
}

/// Sets the header, the extension count and the checksums.
fn finish_edid(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes[..8].copy_from_slice(b"\0\xff\xff\xff\xff\xff\xff\0");
    (bytes[18], bytes[126]) = (1, (bytes.len() / 128 - 1) as u8);
    for block in bytes.as_chunks_mut::<128>().0 {
        block[127] = block[..127].iter().fold(0_u8, |sum, &byte| sum.wrapping_sub(byte));
    }
    bytes
}

/// An EDID 1.4 of `block_count` blocks, which is zero outside `fields`.
fn create_edid(block_count: usize, fields: &[Field<'_>]) -> Vec<u8> {
    let mut bytes = vec![0; 128 * block_count];
    bytes[19] = 4;
    for &(offset, field) in fields {
        bytes[offset..][..field.len()].copy_from_slice(field);
    }
    finish_edid(bytes)
}

fn format_modes(edid: Edid<'_>) -> (Option<String>, String) {
    let modes = Vec::from_iter(edid.modes().map(|mode| mode.to_string()));
    (edid.preferred_mode().map(|mode| mode.to_string()), modes.join(" "))
}

fn get_preferred(edid: Result<Edid<'_>, Error>) -> String {
    format_modes(edid.unwrap()).0.unwrap_or_default()
}

#[test]
fn every_style_gets_the_current_monitor() {
    for_each_model(
        || GpuDevice::new(1280, 800).with_monitor(7680, 4320),
        |fixture| {
            let mut gpu = open_gpu(fixture);
            let expected = "1280x800@60 1920x1080@60 640x480@60 800x600@60 1024x768@60";
            assert_eq!(format_modes(gpu.edid(MAIN, fixture.halt()).unwrap()).1, expected);
            assert_eq!(get_preferred(fixture.block_on(gpu.edid_async(Scanout(1)))), "7680x4320@60");

            // The response to this call predates the resize.
            assert_eq!(gpu.try_edid(MAIN), Ok(None));
            fixture.settle();
            fixture.device.with(|host| host.resize(MAIN, 333, 77));
            assert_eq!(get_preferred(gpu.edid(MAIN, default_timeout())), "333x77@60");

            // Other calls collect the response to this one, and keep it.
            assert_eq!(gpu.try_edid(Scanout(1)), Ok(None));
            assert_eq!(gpu.fit(MAIN, default_timeout()).unwrap().size().width, 333);
            gpu.flush(default_timeout()).unwrap();
            assert_eq!(get_preferred(gpu.try_edid(Scanout(1)).map(Option::unwrap)), "7680x4320@60");
        },
    );
}

#[test]
fn each_kind_of_timing_is_decoded() {
    // 3840x2160 with a total of 4000x2222, at 533.25 MHz in units of 1 kHz.
    let type_7 = b"\x22\0\x14\x01\x23\x08\x80\xff\x0e\x9f\0\0\0\0\0\x6f\x08\x3d\0\0\0\0\0";
    let cases: [(&[Field<'_>], _, _); 8] = [
        (&[], None, ""),
        (
            &[(54, INTERLACED), (90, PROGRESSIVE)],
            Some("1920x1080i@60"),
            "1920x1080i@60 1920x1080@60",
        ),
        (&[(35, b"\x80\x11\xff")], None, "720x400@70 1024x768i@87 1280x1024@75 1152x870@75"),
        (
            &[(38, b"\x81\0\x81\x4f\x81\x80\xd1\xfc\x01\x01  ")],
            None,
            "1280x800@60 1280x960@75 1280x1024@60 1920x1080@120",
        ),
        (&[(19, &[2]), (72, b"\0\0\0\xfa\0\x81\0")], None, "1280x1280@60"),
        (&[(108, b"\0\0\0\xf7\0\x0a\x80\0\0\0\0\x1f")], None, "640x350@85 1920x1440@75"),
        (
            &[(128, b"\x02\x03\x0e\0\x21\x10\x47\x90\x05\x7f\xc1\xdb\xdc\x80"), (142, PROGRESSIVE)],
            None,
            "1920x1080@60 1920x1080@60 1920x1080i@60 5120x2160@100 5120x2160@120 4096x2160@120",
        ),
        (&[(128, b"\x70\x20\x17\x03\0"), (133, type_7)], Some("3840x2160@60"), "3840x2160@60"),
    ];
    for (fields, preferred, modes) in cases {
        let bytes = create_edid(2, fields);
        let actual = format_modes(Edid::parse(&bytes).unwrap());
        assert_eq!((actual.0.as_deref(), &*actual.1), (preferred, modes));
    }
}

#[test]
fn an_invalid_edid_fails_one_call() {
    let fixture = Fixture::mmio(GpuDevice::new(64, 64));
    let (mut gpu, valid) = (open_gpu(&fixture), create_edid(3, &[(54, PROGRESSIVE)]));
    let corrupt = |offset: usize| {
        Vec::from_iter((0..).zip(&valid).map(|(index, byte)| byte ^ u8::from(index == offset)))
    };
    for (bytes, expected) in [
        (Vec::new(), GpuError::EdidLength(0)),
        (valid[..383].to_vec(), GpuError::EdidLength(383)),
        (create_edid(9, &[]), GpuError::EdidLength(1152)),
        (corrupt(7), GpuError::EdidHeader),
        (corrupt(18), GpuError::EdidHeader),
        (corrupt(60), GpuError::EdidChecksum(0)),
        (corrupt(383), GpuError::EdidChecksum(2)),
    ] {
        fixture.device.with(|host| host.set_edid(MAIN, bytes));
        assert_eq!(gpu.edid(MAIN, default_timeout()), Err(expected.into()));
    }
    fixture.device.with(|host| {
        host.set_edid(MAIN, [&valid[..], &[7; 100]].concat());
        host.fail(Header::ERR_UNSPEC, 0);
    });
    assert_eq!(
        gpu.edid(MAIN, default_timeout()),
        Err(GpuError::Refused(Header::ERR_UNSPEC).into())
    );
    assert_eq!(gpu.edid(MAIN, default_timeout()).unwrap().as_bytes(), valid);
    assert_eq!(gpu.try_edid(Scanout(1)), Err(GpuError::NoScanout(Scanout(1)).into()));

    drop(gpu);
    let options = Options::new().without(EDID);
    let mut gpu =
        Gpu::with_options(fixture.transport(), fixture.machine.platform(), options).unwrap();
    assert_eq!(gpu.try_edid(MAIN), Err(missing_features(DeviceType::GPU, EDID)));
    fixture.device.assert_no_violations();
}

#[test]
fn random_blocks_give_only_modes_with_pixels() {
    for seed in 0..300 {
        let mut bytes = random_bytes(seed, 1024);
        // Most bytes are small, so that lengths fit their blocks.
        bytes.iter_mut().filter(|byte| **byte % 4 != 0).for_each(|byte| *byte >>= 2 + seed % 6);
        (1..8).for_each(|index| bytes[128 * index] = [0x02, 0x70][index % 2]);
        let bytes = finish_edid(bytes);
        let edid = Edid::parse(&bytes).unwrap();
        assert!(edid.modes().all(|mode| mode.size.width != 0 && mode.size.height != 0));
        assert!(
            edid.preferred_mode()
                .is_none_or(|preferred| edid.modes().any(|mode| mode == preferred))
        );
    }
}
