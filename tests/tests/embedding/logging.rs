//! The `log` feature, and features by name.

use std::cell::RefCell;

use virtq::gpu::{Scanout, Size};
use virtq::wire::blk;
use virtq::{Blk, DeviceType, Error, Features, Gpu, Input, Options, Spin, Wait};
use virtq_emu::{BlkDevice, GpuDevice, InputDevice, Machine};

thread_local!(static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target() == "virtq"
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            LINES.with_borrow_mut(|lines| {
                lines.push(format!("{} {}", record.level(), record.args()))
            });
        }
    }

    fn flush(&self) {}
}

/// Returns the result of `action`, and the lines that it logged.
fn capture_log<T>(action: impl FnOnce() -> T) -> (T, Vec<String>) {
    // Another test may have set it already.
    let _ = log::set_logger(&Logger);
    log::set_max_level(log::LevelFilter::Trace);
    LINES.take();
    (action(), LINES.take())
}

#[track_caller]
fn assert_logs_error_once<T>(device_name: &str, action: impl FnOnce() -> Result<T, Error>) {
    let (error, lines) = capture_log(|| action().err().unwrap());
    assert_eq!(lines, [format!("ERROR {device_name} device: {error}")]);
}

#[test]
fn negotiation_is_logged_by_name_and_a_successful_call_is_not_logged() {
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(4096));
    let options = Options::new().without(!(blk::FLUSH | Features::VERSION_1));
    let ((), lines) = capture_log(|| {
        let mut disk: Blk =
            Blk::with_options(device.transport(), machine.platform(), options).unwrap();
        disk.read(0, &mut [0; 512], Spin).unwrap();
        assert!(
            format!("{:?}", disk.device()).contains("type: block, features: FLUSH | VERSION_1")
        );
        disk.discard(0..1, Spin).unwrap_err();
    });
    let expected = [
        "INFO block device: negotiated FLUSH | VERSION_1",
        "ERROR block device: required features DISCARD are not offered by the device, or are masked by \
         `Options::without`",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn constructors_and_waiting_calls_log_each_error_once() {
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(4096));
    assert_logs_error_once("display", || Gpu::new(device.transport(), machine.platform()));
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    assert_logs_error_once("block", || disk.read(8, &mut [0; 512], Spin));
    assert_logs_error_once("block", || pollster::block_on(disk.write_async(0, &[0; 5])));
    assert_logs_error_once("block", || disk.flush(Spin.until(|| true)));

    let device = machine.attach_mmio(InputDevice::keyboard());
    let mut keyboard = Input::new(device.transport(), machine.platform()).unwrap();
    assert_logs_error_once("input", || keyboard.next_event(Spin.until(|| true)));

    let device = machine.attach_mmio(GpuDevice::new(32, 32));
    let mut gpu = Gpu::new(device.transport(), machine.platform()).unwrap();
    assert_logs_error_once("display", || pollster::block_on(gpu.monitor_async(Scanout(9))));
    assert_logs_error_once("display", || gpu.set_size(Scanout(0), Size::new(0, 0)).map(drop));
}

#[test]
fn without_a_device_type_a_bit_is_shown_with_each_meaning() {
    let message = (blk::DISCARD | Features::RING_RESET).to_string();
    assert!(message.contains("bit 13 (network HOST_ECN, block DISCARD) | RING_RESET"), "{message}");
    assert_eq!(Features::empty().display(DeviceType::BLOCK).to_string(), "none");
}

#[cfg(target_pointer_width = "64")]
#[test]
fn feature_names_are_those_of_linux() {
    use virtio_bindings::{virtio_blk::*, virtio_gpu::*, virtio_net::*};

    macro_rules! check_names {
        ($device_type:ident $prefix:literal: $($constant:ident)+) => {$(
            let name = Features::bit($constant).display(DeviceType::$device_type);
            assert_eq!(format!("{}{name}", $prefix), stringify!($constant));
        )+};
    }
    check_names!(NETWORK "VIRTIO_NET_F_":
        VIRTIO_NET_F_CSUM VIRTIO_NET_F_GUEST_CSUM VIRTIO_NET_F_CTRL_GUEST_OFFLOADS VIRTIO_NET_F_MTU
        VIRTIO_NET_F_MAC VIRTIO_NET_F_GSO VIRTIO_NET_F_GUEST_TSO4 VIRTIO_NET_F_GUEST_TSO6
        VIRTIO_NET_F_GUEST_ECN VIRTIO_NET_F_GUEST_UFO VIRTIO_NET_F_HOST_TSO4 VIRTIO_NET_F_HOST_TSO6
        VIRTIO_NET_F_HOST_ECN VIRTIO_NET_F_HOST_UFO VIRTIO_NET_F_MRG_RXBUF VIRTIO_NET_F_STATUS
        VIRTIO_NET_F_CTRL_VQ VIRTIO_NET_F_CTRL_RX VIRTIO_NET_F_CTRL_VLAN VIRTIO_NET_F_CTRL_RX_EXTRA
        VIRTIO_NET_F_GUEST_ANNOUNCE VIRTIO_NET_F_MQ VIRTIO_NET_F_CTRL_MAC_ADDR VIRTIO_NET_F_DEVICE_STATS
        VIRTIO_NET_F_VQ_NOTF_COAL VIRTIO_NET_F_NOTF_COAL VIRTIO_NET_F_GUEST_USO4 VIRTIO_NET_F_GUEST_USO6
        VIRTIO_NET_F_HOST_USO VIRTIO_NET_F_HASH_REPORT VIRTIO_NET_F_GUEST_HDRLEN VIRTIO_NET_F_RSS
        VIRTIO_NET_F_RSC_EXT VIRTIO_NET_F_STANDBY VIRTIO_NET_F_SPEED_DUPLEX
    );
    check_names!(BLOCK "VIRTIO_BLK_F_":
        VIRTIO_BLK_F_BARRIER VIRTIO_BLK_F_SIZE_MAX VIRTIO_BLK_F_SEG_MAX VIRTIO_BLK_F_GEOMETRY
        VIRTIO_BLK_F_RO VIRTIO_BLK_F_BLK_SIZE VIRTIO_BLK_F_SCSI VIRTIO_BLK_F_FLUSH
        VIRTIO_BLK_F_TOPOLOGY VIRTIO_BLK_F_CONFIG_WCE VIRTIO_BLK_F_MQ VIRTIO_BLK_F_DISCARD
        VIRTIO_BLK_F_WRITE_ZEROES VIRTIO_BLK_F_SECURE_ERASE VIRTIO_BLK_F_ZONED
    );
    check_names!(GPU "VIRTIO_GPU_F_":
        VIRTIO_GPU_F_VIRGL VIRTIO_GPU_F_EDID VIRTIO_GPU_F_RESOURCE_UUID VIRTIO_GPU_F_RESOURCE_BLOB
        VIRTIO_GPU_F_CONTEXT_INIT
    );
}
