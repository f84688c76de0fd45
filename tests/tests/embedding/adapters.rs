//! Sector numbers, and the `embassy-net-driver` and `embedded-sdmmc` traits. `cargo xtask interop embassy fat`
//! runs those under the real crates.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};

use embassy_net_driver::{Driver, LinkState, RxToken, TxToken};
use embedded_sdmmc::{Block, BlockCount, BlockDevice, BlockIdx};
use virtq::net::{EmbassyDriver, Mac};
use virtq::{Blk, Blocking, Error, Net, Options, Spin};
use virtq_emu::{BlkDevice, Machine, NetDevice};

#[test]
fn a_sector_is_any_common_integer_and_a_negative_one_is_out_of_range() {
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(8192));
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    assert_eq!(disk.capacity_bytes(), 8192);
    let mut data = [[0; 512]; 3];
    disk.write(3_usize, &[7; 512], Spin).unwrap();
    disk.read(3, &mut data[0], Spin).unwrap();
    disk.read(3_u32, &mut data[1], Spin).unwrap();
    disk.read(3_u64, &mut data[2], Spin).unwrap();
    assert_eq!(data, [[7; 512]; 3]);
    assert!(matches!(disk.read(-1, &mut data[0], Spin), Err(Error::OutOfRange { .. })));
}

#[test]
fn an_sdmmc_transfer_covers_consecutive_sectors_and_reports_errors() {
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(2048));
    let disk =
        Blocking(RefCell::new(Blk::new(device.transport(), machine.platform()).unwrap()), Spin);
    assert_eq!(disk.num_blocks(), Ok(BlockCount(4)));
    let mut blocks = [1, 2].map(|byte| Block { contents: [byte; 512] });
    disk.write(&blocks, BlockIdx(1)).unwrap();
    disk.read(&mut blocks, BlockIdx(2)).unwrap();
    assert_eq!([*blocks[0], *blocks[1]], [[2; 512], [0; 512]]);
    assert!(matches!(disk.read(&mut blocks, BlockIdx(3)), Err(Error::OutOfRange { .. })));
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn an_embassy_task_is_woken_by_a_frame_and_a_link_change() {
    let machine = Machine::new();
    let device = machine.attach_mmio(NetDevice::new());
    let net =
        Net::with_options(device.transport(), machine.platform(), Options::new().queue_size(4))
            .unwrap();
    let interrupts = net.device().interrupts();
    device.on_interrupt(move |_| _ = interrupts.handle());
    let mut driver = EmbassyDriver::new(net, Mac([2; 6]));
    let flag = Arc::new(WakeFlag::default());
    let waker = Waker::from(flag.clone());
    let context = &mut Context::from_waker(&waker);
    let take_wakeup = || (machine.step(), flag.0.swap(false, SeqCst)).1;

    assert!(driver.receive(context).is_none() && !take_wakeup());
    device.with(|host| host.inject(&[0xab; 100])).unwrap();
    assert!(take_wakeup());
    let (frame, reply) = driver.receive(context).unwrap();
    frame.consume(|frame| reply.consume(frame.len(), |buffer| buffer.copy_from_slice(frame)));
    take_wakeup();
    assert_eq!(device.with(NetDevice::take_sent), [[0xab; 100]]);

    assert!(driver.link_state(context) == LinkState::Up);
    device.with(|host| host.set_link(false));
    assert!(take_wakeup() && driver.link_state(context) == LinkState::Down);
    device.assert_no_violations();
}
