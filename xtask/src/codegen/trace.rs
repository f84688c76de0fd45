//! Running the probe one instruction at a time, and listing what it did to the other side's memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::isa::{Access, Isa};
use crate::tools::{output, run};

/// What an access touched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Register,
    /// A ring's index, flags or event word, or a packed descriptor's flags.
    Signal,
    /// The rest of a ring, and buffers.
    Data,
}

pub enum Event {
    Access { place: Place, is_store: bool },
    Barrier(String),
}

/// What the probe did between two marks.
#[derive(Default)]
pub struct Step {
    pub name: String,
    pub is_packed: bool,
    /// Whether `ORDER_PLATFORM` was negotiated.
    pub is_hardware: bool,
    pub events: Vec<Event>,
    /// The instructions that touched part of a signal, or a register in a way that is not plain.
    pub misshapen: Vec<String>,
}

#[derive(Default)]
struct Tracer {
    registers: Range<u64>,
    shared: Range<u64>,
    signals: Vec<Range<u64>>,
    steps: Vec<Step>,
    step: Step,
}

pub fn trace(isa: Isa, program: &Path) -> Result<Vec<Step>> {
    let mut objdump = Command::new("llvm-objdump");
    let listing =
        output(objdump.args(["-d", "--no-show-raw-insn", isa.objdump_flag()]).arg(program))?;
    let code: BTreeMap<_, _> = listing.lines().filter_map(instruction).collect();
    let mark = listing.lines().find_map(|line| line.strip_suffix(" <mark>:"));
    let mark = u64::from_str_radix(mark.context("the probe has no `mark`")?, 16)?;

    let log = program.with_extension("log");
    let mut qemu = Command::new(format!("qemu-{}", isa.name()));
    // QEMU 8.1 renamed the first to the second.
    qemu.envs([("QEMU_SINGLESTEP", "1"), ("QEMU_ONE_INSN_PER_TB", "1")]);
    run(qemu.args(["-d", "exec,cpu,nochain", "-D"]).args([&log, program]))?;

    let mut tracer = Tracer::default();
    for dump in std::fs::read_to_string(log)?.split("Trace ").skip(1) {
        let address = u64::from_str_radix(dump.split('/').nth(1).context("no address")?, 16)?;
        if address == mark {
            let [name, start, len] = isa.arguments().map(|name| isa.register(dump, name));
            tracer.mark(str::from_utf8(&name?.to_le_bytes())?.trim_end_matches('\0'), start?, len?);
        }
        let text = code.get(&address).with_context(|| format!("no code at {address:#x}"))?;
        let next = code.range(address + 1..).next().map_or(0, |(&next, _)| next);
        if let Some(barrier) = Isa::barrier(text) {
            tracer.step.events.push(Event::Barrier(barrier.into()));
        }
        for access in isa.accesses(text, dump, next)? {
            tracer.access(access, text);
        }
    }
    tracer.steps.push(tracer.step);
    Ok(tracer.steps)
}

/// A line of the listing, as an address and text with single spaces and no comment.
fn instruction(line: &str) -> Option<(u64, String)> {
    let (address, text) = line.trim_start().split_once(':')?;
    let words = text.split_whitespace().take_while(|&word| word != "#" && word != "//");
    Some((u64::from_str_radix(address, 16).ok()?, words.collect::<Vec<_>>().join(" ")))
}

impl Tracer {
    fn mark(&mut self, name: &str, start: u64, len: u64) {
        match name {
            "regs" => self.registers = start..start + len,
            "shared" => self.shared = start..start + len,
            "signal" => self.signals.push(start..start + len),
            _ => {
                let Step { mut is_packed, mut is_hardware, .. } = self.step;
                if name == "queue" {
                    (is_packed, is_hardware) = (start != 0, len != 0);
                    self.signals.clear();
                }
                let next = Step { name: name.into(), is_packed, is_hardware, ..Step::default() };
                self.steps.push(std::mem::replace(&mut self.step, next));
            }
        }
    }

    fn access(&mut self, Access { address, len, is_store, is_plain }: Access, instruction: &str) {
        let end = address + len;
        let signal = self.signals.iter().find(|signal| signal.start < end && address < signal.end);
        let (place, is_whole) = match signal {
            Some(signal) => (Place::Signal, address <= signal.start && signal.end <= end),
            None if self.registers.contains(&address) => (Place::Register, is_plain),
            None if self.shared.contains(&address) => (Place::Data, true),
            None => return,
        };
        if place != Place::Data && !(is_whole && len <= 8 && address.is_multiple_of(len)) {
            self.step.misshapen.push(instruction.into());
        }
        self.step.events.push(Event::Access { place, is_store });
    }
}
