//! The rows that are measured inside `benches/kernel`, under QEMU.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use itertools::iproduct;
use virtq_timing::{GuestFigures, Record, Run, Sampling, Summary, sample_rounds};

use super::virtual_machine::{ACCELERATOR, Device, VirtualMachine, build_kernel};

const MIB: usize = 1 << 20;

/// The calls over which register accesses and interrupts are averaged.
const COUNTED_CALLS: usize = 32;

/// A contestant's name in the kernel's commands, and in the results.
type Contestant = (&'static str, &'static str);

const PEER: Contestant = ("peer", "virtio-drivers");
const COPYING_PEER: Contestant = ("peer-copy", "virtio-drivers + memcpy");
const MEMCPY: Contestant = ("memcpy", "memcpy");

struct Row {
    name: String,
    target: f64,
    device: Device,
    operation: &'static str,
    wait: &'static str,
    len: usize,
    /// virtq, and then its peer.
    contestants: [Contestant; 2],
}

fn list_rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (operation, (size, len), is_cached) in
        iproduct!(["read", "write"], [("4k", 4096), ("1m", MIB)], [true, false])
    {
        let copy_goal = match (len, is_cached) {
            (MIB, true) => (MEMCPY, 0.7),
            (MIB, false) => (PEER, 0.5),
            _ => (COPYING_PEER, 1.0),
        };
        let mut paths = vec![("slice", "direct", (PEER, 1.0)), ("copy", "copy", copy_goal)];
        paths.extend((len == MIB).then_some(("copy-staging-1m", "copy-staging-1m", copy_goal)));
        // A kernel sleeps when the device is slow.
        let waits =
            [("poll", ""), ("sleep", "/sleep")].into_iter().take(if is_cached { 1 } else { 2 });
        let cache = if is_cached { "cached" } else { "uncached" };
        for ((wait, suffix), (path, contestant, (peer, target))) in iproduct!(waits, paths) {
            rows.push(Row {
                name: format!("guest/blk/{operation}/{size}/{cache}/{path}{suffix}"),
                target,
                device: Device::Disk { is_cached },
                operation,
                wait,
                len,
                contestants: [(contestant, "virtq"), peer],
            });
        }
    }
    rows.extend(["send", "receive"].map(|operation| Row {
        name: format!("guest/tcp/{operation}/64k"),
        target: 1.0,
        device: Device::Network,
        operation,
        wait: "poll",
        len: 64 << 10,
        contestants: [("virtq", "virtq"), PEER],
    }));
    rows
}

/// Measures each row whose name `is_selected`.
pub fn measure_rows(is_selected: impl Fn(&str) -> bool, round_count: usize) -> Result<Vec<Record>> {
    let rows: Vec<_> = list_rows().into_iter().filter(|row| is_selected(&row.name)).collect();
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    eprintln!("building and timing the kernel");
    let kernel = build_kernel()?;
    rows.iter().map(|row| row.measure(&kernel, round_count)).collect()
}

impl Row {
    fn measure(&self, kernel: &Path, round_count: usize) -> Result<Record> {
        let machine = Rc::new(RefCell::new(VirtualMachine::boot(kernel, self.device)?));
        let commands = self.contestants.map(|(contestant, _)| {
            format!("{} {contestant} {} {}", self.operation, self.wait, self.len)
        });

        let mut runs = commands.clone().map(|command| -> Run {
            let (machine, name) = (machine.clone(), self.name.clone());
            Box::new(move |call_count| {
                let sample =
                    machine.borrow_mut().run_command(&format!("{command} {call_count} time"));
                sample.unwrap_or_else(|error| panic!("{name}: {error:#}")).elapsed
            })
        });
        let sampling = Sampling { duration: Duration::from_millis(10), granularity: 1 };
        let rounds = sample_rounds(&mut runs, sampling, round_count, || ());
        let results =
            [0, 1].map(|index| (self.contestants[index].1, Summary::of_run(&rounds, index)));

        let [ours, peer] = commands.map(|command| {
            machine.borrow_mut().run_command(&format!("{command} {COUNTED_CALLS} count"))
        });
        let (ours, peer) = (ours?, peer?);
        let per_call = |total: u64| total as f64 / COUNTED_CALLS as f64;
        let guest = GuestFigures {
            accelerator: ACCELERATOR.into(),
            bytes: self.len,
            register_accesses: per_call(ours.register_accesses),
            interrupts: per_call(ours.interrupts),
            peer_register_accesses: per_call(peer.register_accesses),
            peer_interrupts: per_call(peer.interrupts),
        };
        Ok(Record { guest: Some(guest), ..Record::new(self.name.clone(), self.target, &results) })
    }
}
