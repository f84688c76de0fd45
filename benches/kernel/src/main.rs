//! A kernel that links virtq and `virtio-drivers`, and times whichever the host names.
//!
//! It reads one [`Command`] a line from the serial port, and replies with one [`Sample`] a line. Each
//! command sets up its driver on the machine's only device and resets it afterwards, so that every
//! contestant uses the same device.

#![no_std]
#![no_main]

mod blk;
mod glue;
mod machine;
mod peer_net;
mod tcp;

use core::fmt::Write;

use machine::Serial;

/// `OPERATION CONTESTANT WAIT LEN COUNT MODE`, such as `read direct poll 4096 100 time`.
struct Command<'a> {
    operation: &'a str,
    contestant: &'a str,
    /// `sleep` rather than `poll`.
    sleeps: bool,
    /// Bytes per call.
    len: usize,
    call_count: usize,
    /// `count` rather than `time`: a polling contestant runs with interrupts unmasked, to show how
    /// many the device raises.
    counts_interrupts: bool,
}

/// The totals of one command.
struct Sample {
    nanoseconds: u64,
    register_accesses: u64,
    interrupts: u64,
}

impl<'a> Command<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split(' ');
        Some(Self {
            operation: words.next()?,
            contestant: words.next()?,
            sleeps: words.next()? == "sleep",
            len: words.next()?.parse().ok()?,
            call_count: words.next()?.parse().ok()?,
            counts_interrupts: words.next()? == "count",
        })
    }

    /// Measures `run(self.call_count)`, after an unmeasured `run(1)` that makes any lazy allocation.
    fn measure(&self, mut run: impl FnMut(usize)) -> Sample {
        run(1);
        machine::unmask_interrupts();
        if self.sleeps || !self.counts_interrupts {
            machine::mask_interrupts();
        }
        let (accesses, interrupts) = (glue::get_access_count(), machine::get_interrupt_count());
        let start = machine::get_nanoseconds();
        run(self.call_count);
        let nanoseconds = machine::get_nanoseconds() - start;
        machine::mask_interrupts();
        Sample {
            nanoseconds,
            register_accesses: glue::get_access_count() - accesses,
            interrupts: machine::get_interrupt_count() - interrupts,
        }
    }
}

extern "C" fn main() -> ! {
    machine::enable_device_interrupt();
    let mut storage = tcp::Storage::new();
    let mut client = tcp::Client::new(&mut storage);
    // QEMU discards input that arrives before the serial port has been reset.
    writeln!(Serial, "ready").unwrap();
    for sequence in 0.. {
        let line = machine::read_line();
        let command = Command::parse(&line).unwrap_or_else(|| panic!("invalid command {line:?}"));
        let Sample { nanoseconds, register_accesses, interrupts } = match command.operation {
            "read" | "write" => blk::run_command(&command, sequence),
            "send" | "receive" => client.run_command(&command),
            other => panic!("unknown operation {other:?}"),
        };
        writeln!(Serial, "{nanoseconds} {register_accesses} {interrupts}").unwrap();
    }
    unreachable!()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    let _ = writeln!(Serial, "{info}");
    machine::exit_with_failure()
}
