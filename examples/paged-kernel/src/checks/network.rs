//! ARP requests to QEMU's user network. Only the handler receives, and nothing ever arms the queue.

use virtq::{DeviceType, Error, Net, Options, Spin};

use super::{create_platform, find_device};
use crate::interrupts::IrqLock;
use crate::threads::Semaphore;

/// Several times the number of receive buffers.
const REQUEST_COUNT: u8 = 200;
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const GATEWAY: [u8; 4] = [10, 0, 2, 2];

pub fn check_handler() -> Result<(), Error> {
    static FRAME: IrqLock<[u8; 128]> = IrqLock::new([0; 128]);
    static RECEIVED: Semaphore = Semaphore::new();
    let (transport, line) = find_device(DeviceType::NETWORK)?;
    let options = Options::new().keep_interrupts_enabled();
    let net = Net::with_options(transport, create_platform(), options)?;
    let (device, Net { mut rx, mut tx, .. }) = (net.device().clone(), net);
    // A transmit interrupt would run the handler even if the receive queue had stopped interrupting.
    tx.disarm();
    line.set_handler(&device, move || {
        while FRAME.with(|frame| rx.try_receive(frame)).unwrap().is_some() {
            RECEIVED.up();
        }
    });

    for index in 0..REQUEST_COUNT {
        let sender = [10, 0, 2, 16 + index];
        let arp_request = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, 1];
        tx.send(
            &[&[0xff; 6][..], &MAC, &arp_request, &MAC, &sender, &[0; 6], &GATEWAY].concat(),
            Spin,
        )?;
        RECEIVED.down();
        let reply = FRAME.with(|frame| *frame);
        assert_eq!(
            [&reply[20..22], &reply[28..32], &reply[38..42]],
            [&[0, 2][..], &GATEWAY, &sender]
        );
    }
    println!("ARP replies: {REQUEST_COUNT}");
    Ok(())
}
