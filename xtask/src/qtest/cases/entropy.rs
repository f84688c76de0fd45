//! An entropy device with a rate limit, which leaves each request in the ring until the next period.

use std::fs;

use anyhow::{Result, ensure};
use virtq::queue::Writable;
use virtq::{Buffer, Error, Queue, Rng, Spin, wait};

use super::Abandon::{self, Cancel, Timeout};
use super::{
    Case, allow_timeout, create_timeout, generate_bytes, has_queue_reset, poll_then_cancel,
};
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("entropy/timeout-read-then-drop", |config| abandon_reads(config, Timeout)),
    Case::new("entropy/cancel-read-then-drop", |config| abandon_reads(config, Cancel)),
    Case::new("entropy/close", close_queue),
    Case::new("entropy/queue-reset", reset_queue).only_if(has_queue_reset),
];

/// The device returns `QUOTA` bytes in each period.
const QUOTA: usize = 16;
const PERIOD_MILLISECONDS: u64 = 250;

fn generate_source() -> Vec<u8> {
    generate_bytes(0, 1 << 16)
}

fn start(config: &Config) -> Result<Machine> {
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("source"), generate_source())?;
    let properties = format!("rng=source,max-bytes={QUOTA},period={PERIOD_MILLISECONDS}");
    let backend = "-object rng-random,id=source,filename=source";
    Machine::start(config, directory, "virtio-rng", &properties, backend)
}

/// Waits for the period in which QEMU would fill a buffer that it still had.
fn finish(machine: &Machine) -> Result<()> {
    std::thread::sleep(std::time::Duration::from_millis(PERIOD_MILLISECONDS));
    machine.check_memory()
}

fn check_bytes(data: &[u8]) -> Result<()> {
    let is_from_source = generate_source().windows(data.len()).any(|window| window == data);
    ensure!(is_from_source, "{data:02x?} is not from the back end's file");
    Ok(())
}

fn abandon_reads(config: &Config, abandon: Abandon) -> Result<()> {
    let machine = start(config)?;
    let mut rng = Rng::new(machine.probe()?, machine.ram.clone())?;
    let read_until_abandoned = |rng: &mut Rng| loop {
        let mut data = Buffer::new(&machine.ram, QUOTA)?;
        let result = match abandon {
            Timeout => rng.read(&mut data, create_timeout()),
            Cancel => poll_then_cancel(rng.read_async(&mut data)),
        };
        if allow_timeout(result)?.is_none() {
            return anyhow::Ok(());
        }
    };
    read_until_abandoned(&mut rng)?;
    let mut data = [0; QUOTA];
    let len = rng.read(&mut data, Spin)?;
    check_bytes(&data[..len])?;
    read_until_abandoned(&mut rng)?;
    drop(rng);
    finish(&machine)
}

/// Submits two periods' worth of requests.
fn submit_requests(machine: &Machine, queue: &mut Queue<Writable<Buffer>>) -> Result<()> {
    for _ in 0..2 {
        queue.submit(Writable(machine.create_buffer(&[0; QUOTA])?)).map_err(Error::from)?;
    }
    queue.kick();
    Ok(())
}

fn close_queue(config: &Config) -> Result<()> {
    let machine = start(config)?;
    let mut queue = machine.open_queue(0)?;
    submit_requests(&machine, &mut queue)?;
    let mut returned_count = 0;
    queue.close(|_| returned_count += 1)?;
    ensure!(returned_count == 2, "`close` returned {returned_count} requests");
    finish(&machine)
}

fn reset_queue(config: &Config) -> Result<()> {
    let machine = start(config)?;
    let mut queue = machine.open_queue(0)?;
    submit_requests(&machine, &mut queue)?;
    let mut returned_count = 0;
    queue.reset(|_| returned_count += 1)?;
    ensure!(returned_count == 2, "`reset` returned {returned_count} requests");
    submit_requests(&machine, &mut queue)?;
    let completion = wait::block_on(&mut queue, Spin, Queue::pop)?;
    check_bytes(&completion.request.0[..completion.written.get()?])?;
    drop((completion, queue));
    finish(&machine)
}
