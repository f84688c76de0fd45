//! What other drivers ask of the emulated display, and ours never does.

use virtq::gpu::{Pixel, Scanout};
use virtq::wire::gpu::Header;
use virtq_emu::GpuDevice;
use virtq_tests::violations::gpu::RawGpuDriver;

fn read_red_channel(driver: &RawGpuDriver, scanout: u8) -> Option<Vec<u8>> {
    driver.device.with(|host| {
        Some(
            host.screen(Scanout(scanout))?
                .pixels()
                .iter()
                .map(|pixel| pixel.to_rgba()[0])
                .collect(),
        )
    })
}

#[test]
fn each_format_is_read_in_the_order_of_its_name() {
    for (format, [red, green, blue, alpha]) in [
        (1, [3, 2, 1, 4]),
        (2, [3, 2, 1, 255]),
        (3, [2, 3, 4, 1]),
        (4, [2, 3, 4, 255]),
        (67, [1, 2, 3, 4]),
        (68, [4, 3, 2, 255]),
        (121, [4, 3, 2, 1]),
        (134, [1, 2, 3, 255]),
    ] {
        let mut driver = RawGpuDriver::new(GpuDevice::new(1, 1));
        driver.send((Header::RESOURCE_CREATE_2D, &[9, format, 1, 1]));
        driver.attach(9, &[&[1, 2, 3, 4]]);
        driver.send((Header::TRANSFER_TO_HOST_2D, &[0, 0, 1, 1, 0, 0, 9, 0]));
        driver.send((Header::SET_SCANOUT, &[0, 0, 1, 1, 0, 9]));
        let pixel = driver.device.with(|host| host.screen(Scanout(0)).unwrap()[(0, 0)]);
        assert_eq!(pixel, Pixel::rgba(red, green, blue, alpha), "format {format}");
    }
}

#[test]
fn scanouts_share_a_scattered_resource_and_change_only_where_it_is_flushed() {
    let mut driver = RawGpuDriver::new(GpuDevice::new(2, 2).with_monitor(3, 1));
    driver.send((Header::RESOURCE_CREATE_2D, &[1, 67, 4, 2]));
    let bytes = Vec::from_iter((1..=8).flat_map(|red| [red, 0, 0, 0]));
    driver.attach(1, &[&bytes[..5], &[], &bytes[5..6], &bytes[6..27], &bytes[27..]]);
    driver.send((Header::SET_SCANOUT, &[0, 0, 2, 2, 0, 1]));
    driver.send((Header::SET_SCANOUT, &[1, 1, 3, 1, 1, 1]));
    driver.send((Header::TRANSFER_TO_HOST_2D, &[0, 0, 4, 2, 0, 0, 1, 0]));
    let both =
        |driver: &RawGpuDriver| [0, 1].map(|scanout| read_red_channel(driver, scanout).unwrap());
    assert_eq!(both(&driver), [vec![0; 4], vec![0; 3]]);
    driver.send((Header::RESOURCE_FLUSH, &[1, 0, 2, 2, 1, 0]));
    assert_eq!(both(&driver), [vec![0, 2, 0, 6], vec![6, 7, 0]]);

    // The offset alone selects the source pixels.
    driver.send((Header::TRANSFER_TO_HOST_2D, &[0, 0, 1, 2, 12, 0, 1, 0]));
    driver.send((Header::RESOURCE_FLUSH, &[0, 0, 4, 2, 1, 0]));
    assert_eq!(both(&driver), [vec![4, 2, 8, 6], vec![6, 7, 8]]);

    driver.send((Header::RESOURCE_UNREF, &[1, 0]));
    assert_eq!([0, 1].map(|scanout| read_red_channel(&driver, scanout)), [None, None]);
    driver.device.assert_no_violations();
}

#[test]
fn resources_backings_and_screens_all_count_against_the_limit() {
    let mut driver = RawGpuDriver::new(GpuDevice::new(1, 1).with_memory_limit(64 << 10));
    for [width, height] in [[u32::MAX; 2], [1 << 16; 2], [1 << 30, 1], [128, 128]] {
        assert_eq!(
            driver.send((Header::RESOURCE_CREATE_2D, &[1, 1, width, height])),
            Header::ERR_OUT_OF_MEMORY
        );
    }
    // The second round shows that all of it came back.
    for _ in 0..2 {
        assert_eq!(driver.send((Header::RESOURCE_CREATE_2D, &[1, 1, 100, 100])), Header::OK_NODATA);
        assert_eq!(
            driver.send((Header::SET_SCANOUT, &[0, 0, 100, 100, 0, 1])),
            Header::ERR_OUT_OF_MEMORY
        );
        assert_eq!(driver.send((Header::SET_SCANOUT, &[0, 0, 10, 10, 0, 1])), Header::OK_NODATA);
        assert_eq!(driver.attach(1, &[&[][..]; 2000]), Header::ERR_OUT_OF_MEMORY);
        assert_eq!(driver.attach(1, &[&[0][..]; 100]), Header::OK_NODATA);
        let tiny = (2..).take_while(|&id| {
            driver.send((Header::RESOURCE_CREATE_2D, &[id, 1, 1, 1])) == Header::OK_NODATA
        });
        let last = tiny.last().unwrap();
        assert_eq!(last, 89);
        (1..=last).for_each(|id| {
            assert_eq!(driver.send((Header::RESOURCE_UNREF, &[id, 0])), Header::OK_NODATA)
        });
    }
    driver.device.assert_no_violations();
}
