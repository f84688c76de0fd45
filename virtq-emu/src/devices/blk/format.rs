//! Detects container formats, whose bytes are not the disk's sectors.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use virtq::wire::blk::SECTOR_SIZE;

/// How much of a file's start is examined. A VMDK descriptor can begin with any number of comments.
const HEADER_LEN: usize = 4096;

/// The formats that `qemu-img` creates or reads: its name for each, an offset, and the signature
/// there. The first match counts.
const HEADER_SIGNATURES: [(&str, usize, &[u8]); 13] = [
    ("qcow", 0, b"QFI\xfb\0\0\0\x01"),
    ("qcow2", 0, b"QFI\xfb"),
    ("qed", 0, b"QED\0"),
    ("vdi", 64, b"\x7f\x10\xda\xbe"),
    ("vhdx", 0, b"vhdxfile"),
    ("vpc", 0, b"conectix"),
    ("vmdk", 0, b"KDMV"),
    ("vmdk", 0, b"COWD"),
    ("parallels", 0, b"WithoutFreeSpace"),
    ("parallels", 0, b"WithouFreSpacExt"),
    ("luks", 0, b"LUKS\xba\xbe"),
    ("bochs", 0, b"Bochs Virtual HD Image\0"),
    ("cloop", 0, b"#!/bin/sh\n#V2.0 Format\n"),
];

/// A fixed-size VHD and a DMG are marked only at the start of their last 512 bytes.
const FOOTER_SIGNATURES: [(&str, &[u8]); 2] = [("vpc", b"conectix"), ("dmg", b"koly\0\0\0\x04")];

/// Returns `qemu-img`'s name for the format of `file`, which has `len` bytes, or `None` if it is raw.
pub(super) fn detect_format(file: &File, len: u64) -> io::Result<Option<&'static str>> {
    let mut header = vec![0; len.min(HEADER_LEN as u64) as usize];
    file.read_exact_at(&mut header, 0)?;
    let mut footer = [0; SECTOR_SIZE];
    if let Some(offset) = len.checked_sub(SECTOR_SIZE as u64) {
        file.read_exact_at(&mut footer, offset)?;
    }
    let by_header = HEADER_SIGNATURES.iter().find_map(|&(format, offset, signature)| {
        header.get(offset..)?.starts_with(signature).then_some(format)
    });
    let by_footer = FOOTER_SIGNATURES
        .iter()
        .find_map(|&(format, signature)| footer.starts_with(signature).then_some(format));
    Ok(by_header.or(is_vmdk_descriptor(&header).then_some("vmdk")).or(by_footer))
}

/// A descriptor is text that names the files with the data. Its first setting is the version.
fn is_vmdk_descriptor(header: &[u8]) -> bool {
    let mut lines = header.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    header.starts_with(b"# Disk DescriptorFile")
        || lines
            .find(|line| !line.is_empty() && !line.starts_with(b"#"))
            .is_some_and(|line| matches!(line.strip_prefix(b"version="), Some([b'1'..=b'3'])))
}

/// The shell command that writes a raw copy of the image at `path`. It always names the format,
/// since `qemu-img` takes an image that has only a footer for a raw one.
pub(super) fn format_convert_command(format: &str, path: &Path) -> String {
    // With a directory in front, a name is never read as an option or as `protocol:name`.
    let path = Path::new(".").join(path);
    let path: String = path.to_string_lossy().replace(char::is_control, "?").replace('\'', r"'\''");
    let source = match format {
        "luks" => format!(
            "--object secret,id=key,file=PASSPHRASE_FILE \
             --image-opts 'driver=luks,key-secret=key,file.filename={}'",
            path.replace(',', ",,")
        ),
        _ => format!("-f {format} '{path}'"),
    };
    format!("qemu-img convert -O raw {source} OUTPUT_FILE")
}
