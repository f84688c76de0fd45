//! `virtio_mmio.device=` parameters.

use virtq::transport::MmioParameter;

/// A device's size, base, irq and id.
type Fields = (usize, u64, u32, u32);

/// Each device, or its invalid field.
fn parse_devices(command_line: &str) -> Vec<Result<Fields, &'static str>> {
    let fields = |device: MmioParameter| (device.size, device.base, device.irq, device.id);
    let results = MmioParameter::parse_all(command_line);
    results.map(|result| result.map(fields).map_err(|error| error.field)).collect()
}

#[test]
fn numbers_have_the_radixes_and_suffixes_of_linux() {
    for (value, size, base) in [
        ("4K@0xd0000000:5", 4096, 0xd000_0000),
        ("0x100@0X1f:5", 256, 0x1f),
        ("2m@4096:5", 2 << 20, 4096),
        ("1G@010:5", 1 << 30, 8),
        ("0x1E@0:5", 30, 0),
        ("0x10k@0x100000000:5", 16 << 10, 1 << 32),
    ] {
        assert_eq!(parse_devices(&format!("virtio_mmio.device={value}")), [Ok((size, base, 5, 0))]);
    }
}

#[test]
fn only_kernel_parameters_with_this_name_count_and_ids_continue() {
    let command_line = "quiet xvirtio_mmio.device=1@1:1 note=\"a virtio_mmio.device=2@2:2\" \
        virtio_mmio.device=3@3:3\tvirtio-mmio.device=\"4@4:4:74\"  \"virtio_mmio.device=5@5:05\"\n\
        -- virtio_mmio.device=6@6:6";
    assert_eq!(
        parse_devices(command_line),
        [Ok((3, 3, 3, 0)), Ok((4, 4, 4, 74)), Ok((5, 5, 5, 75))]
    );
    assert_eq!(parse_devices(""), []);
}

#[test]
fn an_error_names_its_field_and_later_devices_still_parse() {
    for (field, values) in [
        (
            "size",
            &["", "@1:1", "0@1:1", "4KB@1:1", "4é@1:1", "08@1:1", "+4@1:1", "16E@1:1", "0x@1:1"][..],
        ),
        (
            "base",
            &[
                "4K",
                "4K@:1",
                "4K@-1:1",
                "4K@1K:1",
                "4K@0xffffffffffffffff:1",
                "1@0x10000000000000000:1",
            ],
        ),
        ("irq", &["4K@1", "4K@1:", "4K@1:0", "4K@1:0x5", "4K@1:4294967296", "4K@1:5,"]),
        ("id", &["4K@1:1:", "4K@1:1:2:3", "4K@1:1:-1"]),
    ] {
        for value in values {
            let command_line = format!("virtio_mmio.device={value} virtio_mmio.device=1@2:3");
            assert_eq!(parse_devices(&command_line), [Err(field), Ok((1, 2, 3, 0))], "{value}");
        }
    }
    let error =
        MmioParameter::parse_all("virtio_mmio.device=4K@0x1000").next().unwrap().unwrap_err();
    assert!(
        error.to_string().starts_with("virtio_mmio.device=4K@0x1000: <irq> is missing or invalid")
    );
}
