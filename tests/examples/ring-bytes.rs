//! Prints a queue's memory after each step of one scripted exchange, under every set of ring
//! features. `cargo xtask cross` requires the same text from every target.

use std::error::Error;

use virtq::mem::AtomicAccess;
use virtq::queue::{Readable, Writable};
use virtq::wire::{Le16, Le32, Le64, QueueIndex, RingFormat};
use virtq::{Buffer, DeviceAddress, Features, Options};
use virtq_emu::Machine;
use virtq_emu::guest::Threading;
use virtq_emu::queue::{Outcome, Queue};
use virtq_tests::{FakeTransport, ring_features};

/// Above 4 GiB, with unlike bytes, so that a truncated or swapped address shows.
const BASE: DeviceAddress = DeviceAddress::new(0x0102_0304_0506_0000);
const LEN: usize = 0x8000;

fn main() -> Result<(), Box<dyn Error>> {
    ring_features().try_for_each(exchange)
}

fn exchange(features: Features) -> Result<(), Box<dyn Error>> {
    let machine = Machine::with_memory(&[(BASE, LEN)], Threading::Stepped)?;
    let platform = machine.platform();
    let options = Options::new().queue_size(8);
    // SAFETY: the device below serves on this thread, and is dropped first.
    let (mut driver, areas) = unsafe {
        FakeTransport::create_queue::<_, AtomicAccess>(platform.clone(), features, options)
    }?;
    // SAFETY: only this thread uses the memory.
    let mut device = Queue::new(unsafe { machine.memory() }, QueueIndex(0), &areas, features)?;

    // The three areas in full, and all that is not zero besides: indirect tables and replies.
    let snapshot = |device: &Queue, step: &str| {
        let lens = RingFormat::from_features(features).area_lens(areas.size);
        print!("{:#x} {step}:", features.bits());
        for (start, len) in [areas.descriptors, areas.driver, areas.device].into_iter().zip(lens) {
            let mut bytes = vec![0; len];
            device.memory().read(start, &mut bytes)?;
            print!(" {bytes:02x?}");
        }
        let mut all = vec![0; LEN];
        device.memory().read(BASE, &mut all)?;
        for (row, bytes) in all.chunks(16).enumerate().filter(|(_, bytes)| *bytes != [0; 16]) {
            print!(" {:#x}={bytes:02x?}", row * 16);
        }
        println!();
        Ok::<(), Box<dyn Error>>(())
    };

    // Five rounds of three requests go round the ring, whether or not they are indirect.
    for round in 0..5_u16 {
        for request in 0..3 {
            let header = Readable(Buffer::new(&platform, 0x102 + request)?);
            driver.submit((header, Writable(Buffer::new(&platform, 14 + request / 2)?)))?;
        }
        assert!(!driver.arm() && device.arm());
        snapshot(&device, "submitted")?;

        let served = device.serve(3, |chain| {
            chain
                .writer
                .write_value(Le64::new(0x1112_1314_1516_1718))
                .expect("the writable buffer is long enough");
            chain
                .writer
                .write_value(Le32::new(0x2122_2324))
                .expect("the writable buffer is long enough");
            chain
                .writer
                .write_value(Le16::new(0x3100 + round))
                .expect("the writable buffer is long enough");
            Ok(Outcome::Done)
        })?;
        snapshot(&device, "served")?;

        assert_eq!((served, driver.reap(3, drop)?), (3, 3));
        driver.disarm();
        device.disarm();
        snapshot(&device, "reaped")?;
    }
    Ok(())
}
