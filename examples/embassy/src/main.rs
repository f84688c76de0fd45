//! TCP under `embassy-net` and `embassy-executor`. The kernel finds its network device in the device tree, gets
//! an address by DHCP, exchanges data with a server, and waits for the link to go down.
//!
//! `cargo xtask interop embassy` builds it, boots it and runs the server.

#![no_std]
#![no_main]

extern crate alloc;

mod board;

use alloc::boxed::Box;
use core::net::Ipv4Addr;

use dtoolkit::fdt::Fdt;
use dtoolkit::standard::NodeStandard;
use dtoolkit::{Node, Property};
use embassy_executor::raw::Executor;
use embassy_net::tcp::TcpSocket;
use embassy_net::{Config, Runner, Stack, StackResources};
use embedded_io_async::{Read, Write};
use virtq::net::EmbassyDriver;
use virtq::{DeviceType, HeapPlatform, Mmio, Net, Transport};

const SERVER: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 0, 2, 100), 7);
const CHUNK_COUNT: u8 = 32;
const CHUNK_LEN: usize = 8192;

extern "C" fn main(device_tree: *const u8) -> ! {
    board::init();
    // SAFETY: QEMU passes a device tree, which nothing overwrites.
    let device_tree = unsafe { Fdt::from_raw(device_tree) }.unwrap();
    let (transport, irq) = find_network_device(device_tree).expect("no network device");
    // SAFETY: paging is off, so every address is a physical one.
    let net = Net::new(transport, unsafe { HeapPlatform::new(|address| address) }).unwrap();
    let interrupts = net.device().interrupts();
    let mac = net.control.mac().unwrap().expect("QEMU's device has an address");

    let resources = Box::leak(Box::new(StackResources::<2>::new()));
    let config = Config::dhcpv4(Default::default());
    let (stack, runner) = embassy_net::new(EmbassyDriver::new(net, mac), config, resources, 1);
    let executor = Box::leak(Box::new(Executor::new(core::ptr::null_mut())));
    executor.spawner().spawn(run_stack(runner).unwrap());
    executor.spawner().spawn(run_client(stack).unwrap());
    board::run_executor(executor, irq, || _ = interrupts.handle())
}

/// Returns the transport and the interrupt line.
fn find_network_device(device_tree: Fdt<'_>) -> Option<(Mmio, u32)> {
    device_tree.find_node("/soc")?.find_compatible("virtio,mmio").find_map(|node| {
        let region = node.reg().ok()??.next()?;
        let (base, size) = (region.address::<u64>().ok()?, region.size::<u64>().ok()?);
        // SAFETY: the device tree says that a slot is here, and nothing else drives it.
        let transport = unsafe { Mmio::probe(base as *mut u8, size as usize) }.ok()??;
        let irq = node.property("interrupts")?.value_as().ok()?;
        (transport.device_type() == DeviceType::NETWORK).then_some((transport, irq))
    })
}

#[embassy_executor::task]
async fn run_stack(mut runner: Runner<'static, EmbassyDriver>) -> ! {
    runner.run().await
}

/// The server returns each byte inverted.
#[embassy_executor::task]
async fn run_client(stack: Stack<'static>) {
    stack.wait_config_up().await;
    log::info!("leased {}", stack.config_v4().unwrap().address);

    let [mut rx_buffer, mut tx_buffer, mut chunk] = [[0; CHUNK_LEN]; 3];
    let mut socket = TcpSocket::new(stack, &mut rx_buffer, &mut tx_buffer);
    socket.connect(SERVER).await.unwrap();
    for index in 0..CHUNK_COUNT {
        chunk.fill(index);
        socket.write_all(&chunk).await.unwrap();
        socket.read_exact(&mut chunk).await.unwrap();
        assert!(chunk == [!index; CHUNK_LEN], "reply {index} is wrong");
    }

    log::info!("waiting for the link to go down");
    stack.wait_link_down().await;
    board::exit(true)
}
