//! Images that are not raw, and images that shrink. `cargo xtask interop image-formats` has the
//! files that `qemu-img` makes.

use std::fs;

use virtq::{Blk, Error, Spin};
use virtq_emu::devices::blk::Access;
use virtq_emu::{BlkDevice, Machine};

use crate::{Scratch, stdout_of};

const IMAGE_LEN: usize = 4096;

/// Each format's name for `qemu-img`, and a signature with its offset.
const SIGNATURES: [(&str, usize, &[u8]); 18] = [
    ("qcow", 0, b"QFI\xfb\0\0\0\x01"),
    ("qcow2", 0, b"QFI\xfb\0\0\0\x02"),
    ("qcow2", 0, b"QFI\xfb\0\0\0\x03"),
    ("qed", 0, b"QED\0"),
    ("vdi", 64, b"\x7f\x10\xda\xbe"),
    ("vhdx", 0, b"vhdxfile"),
    ("vpc", 0, b"conectix"),
    ("vpc", IMAGE_LEN - 512, b"conectix"),
    ("vmdk", 0, b"KDMV"),
    ("vmdk", 0, b"COWD"),
    ("vmdk", 0, b"# Disk DescriptorFile\nversion=1\n"),
    ("vmdk", 0, b"# A comment\r\n \r\nversion=3\r\nCID=1\r\n"),
    ("parallels", 0, b"WithoutFreeSpace"),
    ("parallels", 0, b"WithouFreSpacExt"),
    ("luks", 0, b"LUKS\xba\xbe"),
    ("bochs", 0, b"Bochs Virtual HD Image\0"),
    ("cloop", 0, b"#!/bin/sh\n#V2.0 Format\n"),
    ("dmg", IMAGE_LEN - 512, b"koly\0\0\0\x04"),
];

fn write_image(scratch: &Scratch, offset: usize, signature: &[u8]) -> Vec<u8> {
    let mut image = vec![0; IMAGE_LEN];
    image[offset..][..signature.len()].copy_from_slice(signature);
    fs::write(scratch.path("image"), &image).unwrap();
    image
}

#[test]
fn each_container_format_is_refused_with_the_command_that_converts_it() {
    let scratch = Scratch::new();
    for (format, offset, signature) in SIGNATURES {
        write_image(&scratch, offset, signature);
        let error = BlkDevice::open(scratch.path("image"), Access::ReadWrite).unwrap_err();
        let message = error.to_string();
        let option = if format == "luks" { "driver=luks,".into() } else { format!("-f {format} ") };
        for expected in [&option, "qemu-img convert", "--raw", "BlkDevice::open_raw"] {
            assert!(message.contains(expected), "{expected:?} in {message}");
        }
        scratch.assert_refuses("run image --out copy", &option);
        #[cfg(vhost_user)]
        scratch.assert_refuses("serve blk image --socket socket", &option);
    }
}

#[test]
fn raw_overrides_the_signature() {
    for (_, offset, signature) in SIGNATURES {
        let scratch = Scratch::new();
        let image = write_image(&scratch, offset, signature);
        stdout_of(&mut scratch.command("run image --raw --out copy"));
        assert!(fs::read(scratch.path("copy")).unwrap() == image);
    }
}

#[test]
fn a_signature_at_another_offset_is_data() {
    let scratch = Scratch::new();
    let comment = ("none", 0, &b"# A comment\nname=1\nversion=1\n"[..]);
    for (_, offset, signature) in SIGNATURES
        .map(|(format, _, signature)| (format, 512, signature))
        .into_iter()
        .chain([comment])
    {
        write_image(&scratch, offset, signature);
        BlkDevice::open(scratch.path("image"), Access::ReadOnly).unwrap();
    }
}

#[test]
fn sectors_lost_to_truncation_keep_failing() {
    type Operation = fn(&mut Blk, u64) -> Result<(), Error>;
    let operations: [Operation; _] = [
        |disk, sector| disk.write(sector, &[7; 512], Spin),
        |disk, sector| disk.write_zeroes(sector..sector + 1, Spin),
        |disk, sector| disk.discard(sector..sector + 1, Spin),
        |disk, sector| disk.read(sector, &mut [0; 512], Spin),
    ];
    for first_operation in operations {
        let (scratch, machine) = (Scratch::new(), Machine::new());
        let path = scratch.path("image");
        fs::write(&path, [1; IMAGE_LEN]).unwrap();
        let device = machine.attach_mmio(BlkDevice::open(&path, Access::ReadWrite).unwrap());
        let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.set_len(1100).unwrap();
        assert_eq!(first_operation(&mut disk, 7), Err(Error::Io));
        assert_eq!(file.metadata().unwrap().len(), 1100);
        assert!(device.with(BlkDevice::take_host_error).unwrap().to_string().contains("shrunk"));

        // Restoring the length does not restore the data.
        file.set_len(IMAGE_LEN as u64).unwrap();
        device.with(|disk| disk.resize(2 * IMAGE_LEN as u64)).unwrap();
        for operation in operations {
            let results = [1, 2, 7].map(|sector| operation(&mut disk, sector));
            assert_eq!(results, [Ok(()), Err(Error::Io), Err(Error::Io)]);
        }
    }
}
