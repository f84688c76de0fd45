//! A `virtiofsd` that is stopped by a signal while it has requests, and that writes their data to guest memory
//! when it continues.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use virtq::dma::Direction;
use virtq::fs::{InHeader, OutHeader, Transfer};
use virtq::zerocopy::IntoBytes;
use virtq::{Buffer, Error, Fs, Options, Spin};

use super::Abandon::{self, Cancel, Timeout};
use super::{
    Case, STALL_POLLS, create_timeout, generate_bytes, has_vhost_user_rings, poll_then_cancel,
};
use crate::interop::daemon::Daemon;
use crate::qemu::start_virtiofsd;
use crate::qtest::machine::{Config, Machine};
use crate::tools::run;

pub const CASES: &[Case] = &[
    Case::new("virtio-fs/timeout-then-drop", |config| abandon_reads(config, Timeout))
        .only_if(has_vhost_user_rings),
    Case::new("virtio-fs/cancel-then-drop", |config| abandon_reads(config, Cancel))
        .only_if(has_vhost_user_rings),
];

/// The read with `unique` n takes the file's chunk n, so a reply to another request shows.
const CHUNK_LEN: usize = 4096;

fn send_signal(signal: &str, process_id: u32) -> Result<()> {
    run(Command::new("sh").arg("-c").arg(format!("kill -{signal} {process_id}")))
}

/// Stops the daemon until the driver has polled `STALL_POLLS` times.
fn stall_daemon(machine: &Machine, daemon: &mut Daemon) -> Result<()> {
    let process_id = daemon.child.id();
    send_signal("STOP", process_id)?;
    // Each thread's state follows its name.
    let is_stopped = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    };
    daemon.wait_until("stop", |_| {
        fs::read_dir(format!("/proc/{process_id}/task"))
            .is_ok_and(|tasks| tasks.flatten().all(is_stopped))
    })?;
    machine.bus.schedule(STALL_POLLS, move || send_signal("CONT", process_id).unwrap());
    Ok(())
}

/// The next read must not take an abandoned one's reply. The driver is then dropped with another.
fn abandon_reads(config: &Config, abandon: Abandon) -> Result<()> {
    let directory = tempfile::tempdir()?;
    fs::create_dir(directory.path().join("share"))?;
    let chunks = [0, 1, 2].map(|index| generate_bytes(index, CHUNK_LEN));
    fs::write(directory.path().join("share/file"), chunks.concat())?;
    let mut daemon = start_virtiofsd(directory.path())?;
    let backend = "-chardev socket,id=vhost,path=vhost";
    let machine =
        Machine::start(config, directory, "vhost-user-fs", "chardev=vhost,tag=share", backend)?;

    let mut fs = Fs::with_payload(machine.probe()?, machine.ram.clone(), Options::new())?;
    let mut send_request = |opcode, node, body: &[u8]| {
        let (header, mut reply) = (InHeader::new(opcode, 9, node, body.len()), [0; 256]);
        fs.requests.request_write(header.as_bytes(), body, &mut reply, Spin)?;
        let errno = OutHeader::from_message(&reply).map(|header| header.errno());
        ensure!(errno == Some(0), "opcode {opcode} failed with errno {errno:?}");
        Ok(u64::from_le_bytes(reply[16..24].try_into()?))
    };
    send_request(InHeader::INIT, 0, [7, 31, 0, 0].map(u32::to_le_bytes).as_bytes())?;
    let node = send_request(InHeader::LOOKUP, 1, b"file\0")?;
    let handle = send_request(InHeader::OPEN, node, &[0; 8])?;
    let create_read = |index: u64| {
        let body = [handle, index * CHUNK_LEN as u64, CHUNK_LEN as u64, 0, 0].map(u64::to_le_bytes);
        let header = InHeader::new(InHeader::READ, index, node, size_of_val(&body));
        anyhow::Ok(Transfer {
            request: machine.create_buffer(&[header.as_bytes(), body.as_bytes()].concat())?,
            reply: Buffer::new(&machine.ram, size_of::<OutHeader>())?,
            data: Buffer::new(&machine.ram, CHUNK_LEN)?,
            direction: Direction::FromDevice,
        })
    };
    for index in [1, 2] {
        stall_daemon(&machine, &mut daemon)?;
        let read = create_read(index)?;
        let result = match abandon {
            Timeout => fs.requests.call(read, create_timeout()).map_err(Error::from),
            Cancel => poll_then_cancel(async { Ok(fs.requests.call_async(read).await?) }),
        };
        ensure!(matches!(result, Err(Error::TimedOut)), "a stopped daemon answered: {result:?}");
        if index == 1 {
            let done = fs.requests.call(create_read(0)?, Spin).map_err(Error::from)?;
            ensure!(
                done.data_len() == Ok(CHUNK_LEN) && *done.transaction.data == chunks[0],
                "the data is wrong"
            );
        }
    }
    drop(fs);
    machine.check_memory()
}
