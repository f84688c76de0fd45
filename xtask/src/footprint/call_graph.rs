//! The worst-case stack depth of a riscv64 program, over every path of its call graph.
//!
//! Direct calls come from the machine code, so they include those that the back end adds, such as
//! `memcpy`. Indirect calls come from [`indirect_calls`]. Callbacks that the kernel provides, such as
//! a waker, are not in the program and are not counted.

use std::collections::{BTreeSet, HashMap};

use super::indirect_calls;
use super::program::{Function, Program};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Call {
    /// An index into `Program::functions`.
    callee: usize,
    /// The caller has already released its frame.
    is_tail_call: bool,
    is_indirect: bool,
}

#[derive(Clone, Default)]
pub struct Chain {
    pub depth: u64,
    /// Indices into `Program::functions`, innermost first.
    pub functions: Vec<usize>,
}

pub struct CallGraph<'a> {
    functions: &'a [Function],
    calls: Vec<BTreeSet<Call>>,
    /// For each function, the functions that it can reach.
    reachable: Vec<BTreeSet<usize>>,
    /// By function, and by the active indirect callees that it can reach again. `None` marks a
    /// visit in progress.
    cache: HashMap<(usize, BTreeSet<usize>), Option<Chain>>,
}

impl<'a> CallGraph<'a> {
    pub fn new(program: &'a Program, llvm_ir: &str) -> Self {
        let functions = &program.functions[..];
        let indirect_callees = indirect_calls::resolve_callees(llvm_ir);
        let find_calls = |caller: &Function| {
            let direct = decode_jumps(caller).into_iter().filter_map(|(target, is_jump)| {
                let callee = functions.iter().position(|callee| callee.address == target)?;
                // The machine outliner moves the end of a function, with its epilogue, behind a jump.
                let is_tail_call = is_jump && !functions[callee].symbol.starts_with("OUTLINED_");
                Some(Call { callee, is_tail_call, is_indirect: false })
            });
            let indirect = indirect_callees.get(&*caller.symbol).into_iter().flatten();
            // A callee that the linker discarded has no reachable reference to its address.
            let indirect = indirect.filter_map(|&symbol| {
                let callee = functions.iter().position(|callee| callee.symbol == symbol)?;
                Some(Call { callee, is_tail_call: false, is_indirect: true })
            });
            direct.chain(indirect).collect()
        };
        let calls: Vec<BTreeSet<Call>> = functions.iter().map(find_calls).collect();
        let find_reachable = |start: usize| {
            let (mut reachable, mut pending) = (BTreeSet::new(), vec![start]);
            while let Some(caller) = pending.pop() {
                let callees = calls[caller].iter().map(|call| call.callee);
                pending.extend(callees.filter(|&callee| reachable.insert(callee)));
            }
            reachable
        };
        let reachable = (0..functions.len()).map(find_reachable).collect();
        Self { functions, calls, reachable, cache: HashMap::new() }
    }

    /// Returns the deepest chain from `entry`.
    ///
    /// The candidates of an indirect call may include one of its own callers, as when one drop
    /// function releases a field through another. A chain therefore enters each function through
    /// a pointer at most once. A cycle of direct calls, such as the drop glue of a list whose nodes
    /// are unlinked first, also counts once.
    pub fn find_deepest_chain(&mut self, entry: usize) -> Chain {
        self.visit_function(entry, &BTreeSet::new())
    }

    fn visit_function(&mut self, index: usize, active_callees: &BTreeSet<usize>) -> Chain {
        let frame_size = self.functions[index].frame_size;
        let key = (index, active_callees & &self.reachable[index]);
        if let Some(chain) = self.cache.get(&key) {
            return chain.clone().unwrap_or_default();
        }
        self.cache.insert(key.clone(), None);
        let mut deepest = Chain { depth: frame_size, functions: vec![index] };
        for Call { callee, is_tail_call, is_indirect } in self.calls[index].clone() {
            let mut active_callees = key.1.clone();
            if is_indirect && !active_callees.insert(callee) {
                continue;
            }
            let mut chain = self.visit_function(callee, &active_callees);
            if !is_tail_call {
                chain.depth += frame_size;
                chain.functions.push(index);
            }
            if chain.depth > deepest.depth {
                deepest = chain;
            }
        }
        self.cache.insert(key, Some(deepest.clone()));
        deepest
    }
}

/// Returns the target of each `jal`, `c.j` and `auipc`-`jalr` pair, and whether it discards the
/// return address.
fn decode_jumps(function: &Function) -> Vec<(u64, bool)> {
    const AUIPC: u32 = 0x17;
    const JALR: u32 = 0x67;
    const JAL: u32 = 0x6f;
    // The bit of the offset that each bit of the instruction holds, from its highest immediate bit down.
    const JAL_BITS: [u32; 20] =
        [20, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 11, 19, 18, 17, 16, 15, 14, 13, 12];
    const C_J_BITS: [u32; 11] = [11, 4, 9, 8, 10, 6, 7, 3, 2, 1, 5];

    let decode_offset = |instruction: u32, sign_bit: u32, bits: &[u32]| -> i64 {
        let values = (0..=sign_bit)
            .rev()
            .zip(bits)
            .map(|(from, to)| i64::from(instruction >> from & 1) << to);
        values.enumerate().map(|(index, value)| if index == 0 { -value } else { value }).sum()
    };
    let read_word = |offset: usize| {
        let bytes = function.instructions.iter().skip(offset).take(4);
        bytes.rfold(0, |word, &byte| word << 8 | u32::from(byte))
    };
    let is_link_discarded = |instruction: u32| instruction >> 7 & 31 == 0;
    let (mut jumps, mut offset) = (Vec::new(), 0);
    while offset < function.instructions.len() {
        let (instruction, next) = (read_word(offset), read_word(offset + 4));
        let jump = match instruction & 0x7f {
            JAL => {
                Some((decode_offset(instruction, 31, &JAL_BITS), is_link_discarded(instruction)))
            }
            AUIPC if next & 0x7f == JALR && next >> 15 & 31 == instruction >> 7 & 31 => {
                let upper = i64::from((instruction & !0xfff).cast_signed());
                Some((upper + i64::from(next.cast_signed() >> 20), is_link_discarded(next)))
            }
            _ if instruction & 0xe003 == 0xa001 => {
                Some((decode_offset(instruction, 12, &C_J_BITS), true))
            }
            _ => None,
        };
        let address = function.address + offset as u64;
        jumps.extend(
            jump.map(|(distance, is_jump)| (address.wrapping_add_signed(distance), is_jump)),
        );
        offset += if instruction & 3 == 3 { 4 } else { 2 };
    }
    jumps
}
