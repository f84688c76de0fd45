//! What the check knows of each instruction set: its barriers, and how it addresses memory.

use anyhow::{Context, Result};

/// Why a barrier is needed, as in `virtq::mem::Barrier`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Purpose {
    Release,
    Acquire,
    Full,
    Doorbell,
    Register,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Isa {
    Aarch64,
    Riscv64,
    #[value(name = "x86_64", alias = "x86-64")]
    X86_64,
}

/// One access to memory.
#[derive(Clone, Copy)]
pub struct Access {
    pub address: u64,
    pub len: u64,
    pub is_store: bool,
    /// Whether a hypervisor can decode it: one general register, and no change to the base.
    pub is_plain: bool,
}

impl Isa {
    /// The name in Rust and in QEMU.
    pub fn name(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64",
            Self::Riscv64 => "riscv64",
            Self::X86_64 => "x86_64",
        }
    }

    pub fn target(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64-unknown-none",
            Self::Riscv64 => "riscv64gc-unknown-none-elf",
            Self::X86_64 => "x86_64-unknown-none",
        }
    }

    /// What `llvm-objdump` needs to print the syntax that is read here.
    pub fn objdump_flag(self) -> &'static str {
        match self {
            Self::Aarch64 => "--mattr=+neon",
            Self::Riscv64 => "--mattr=+m,+a,+f,+d,+c",
            Self::X86_64 => "--x86-asm-syntax=intel",
        }
    }

    /// The registers that hold a C function's first three arguments.
    pub fn arguments(self) -> [&'static str; 3] {
        match self {
            Self::Aarch64 => ["x0", "x1", "x2"],
            Self::Riscv64 => ["a0", "a1", "a2"],
            Self::X86_64 => ["rdi", "rsi", "rdx"],
        }
    }

    /// The instructions that serve a purpose, when the other side is hardware or another CPU. None
    /// is listed if the order of the accesses is enough.
    pub fn barriers(self, purpose: Purpose, is_hardware: bool) -> &'static [&'static str] {
        use Purpose::{Acquire, Doorbell, Full, Register, Release};
        match (self, purpose, is_hardware) {
            (Self::Aarch64, Release | Full, false) => &["dmb ish"],
            (Self::Aarch64, Acquire, false) => &["dmb ishld", "dmb ish"],
            (Self::Aarch64, Acquire, true) => &["dmb oshld", "dmb osh"],
            (Self::Aarch64, Doorbell, _) => &["dmb oshst", "dmb osh"],
            (Self::Aarch64, Release | Full | Register, _) => &["dmb osh"],

            (Self::Riscv64, Release, false) => &["fence rw, w", "fence rw, rw"],
            (Self::Riscv64, Acquire, false) => &["fence r, rw", "fence rw, rw"],
            (Self::Riscv64, Full, false) => &["fence rw, rw"],
            (Self::Riscv64, Release, true) => &["fence iorw, ow", "fence"],
            (Self::Riscv64, Acquire, true) => &["fence ir, iorw", "fence"],
            (Self::Riscv64, Full, true) => &["fence"],
            (Self::Riscv64, Doorbell, _) => &["fence w, o", "fence"],
            (Self::Riscv64, Register, _) => &["fence io, rw", "fence"],

            (Self::X86_64, Full, false) => &["lock", "mfence"],
            (Self::X86_64, Full, true) => &["mfence"],
            (Self::X86_64, ..) => &[],
        }
    }

    /// The barrier that an instruction is, in the spelling of [`Isa::barriers`].
    pub fn barrier(instruction: &str) -> Option<&str> {
        match instruction.split(' ').next()? {
            "dmb" | "fence" | "mfence" => Some(instruction),
            "lock" => Some("lock"),
            _ => None,
        }
    }

    /// A register's value in one of QEMU's dumps.
    pub fn register(self, dump: &str, name: &str) -> Result<u64> {
        let label = match (self, name.split_at(1)) {
            (Self::Aarch64, ("x" | "w", number)) => format!("X{number:0>2}="),
            (Self::Aarch64, _) => format!(" {}=", name.to_uppercase()),
            (Self::Riscv64, _) => format!("/{name} "),
            (Self::X86_64, _) => format!("{:<3}=", name.to_uppercase()),
        };
        let digits = dump.split_once(&label).and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(u64::from_str_radix(digits.with_context(|| format!("QEMU shows no {name}"))?, 16)?)
    }

    /// The accesses that an instruction makes, given the registers before it and the next
    /// instruction's address.
    pub fn accesses(self, instruction: &str, dump: &str, next: u64) -> Result<Vec<Access>> {
        let (mnemonic, operands) = instruction.split_once(' ').unwrap_or((instruction, ""));
        let value = |term: &str| match term {
            "rip" => Ok(next),
            _ => number(term).map_or_else(|| self.register(dump, term), Ok),
        };
        match self {
            Self::Aarch64 => aarch64(mnemonic, operands, value).map(Vec::from_iter),
            Self::Riscv64 => riscv64(mnemonic, operands, value).map(Vec::from_iter),
            Self::X86_64 => x86_64(mnemonic, operands, value),
        }
        .with_context(|| format!("cannot decode `{instruction}`"))
    }
}

/// A signed number, in decimal or in hexadecimal.
fn number(text: &str) -> Option<u64> {
    let text = text.trim_start_matches('#');
    match (text.strip_prefix('-'), text.strip_prefix("0x")) {
        (Some(magnitude), _) => number(magnitude).map(u64::wrapping_neg),
        (_, Some(digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.parse().ok(),
    }
}

/// Such as `strh w8, [x9, w10, uxtw #1]`, `ldp x0, x1, [sp], #16` and `str w0, [x1, #4]!`.
fn aarch64(
    mnemonic: &str,
    operands: &str,
    value: impl Fn(&str) -> Result<u64>,
) -> Result<Option<Access>> {
    let is_store = mnemonic.starts_with("st");
    let Some((data, rest)) =
        operands.rsplit_once('[').filter(|_| is_store || mnemonic.starts_with("ld"))
    else {
        return Ok(None);
    };
    let (inside, write_back) = rest.split_once(']').context("no bracket")?;
    let mut terms = inside.split(", ");
    let base = value(terms.next().context("no base")?)?;
    let offset = terms.next().map_or(Ok(0), &value)?;
    let extension = terms.next().unwrap_or_default();
    let (extension, shift) = extension.split_once(' ').unwrap_or((extension, "0"));
    let offset = match extension {
        "uxtw" => u64::from(offset as u32),
        "sxtw" => offset as i32 as u64,
        _ => offset,
    };
    let len = match (mnemonic.chars().last(), data.chars().next()) {
        (Some('b'), _) | (_, Some('b')) => 1,
        (Some('h'), _) | (_, Some('h')) => 2,
        (Some('w'), _) | (_, Some('w' | 's')) => 4,
        (_, Some('x' | 'd')) => 8,
        _ => 16,
    };
    let is_pair = mnemonic.contains('p');
    Ok(Some(Access {
        address: base.wrapping_add(offset << value(shift)?),
        len: len << u8::from(is_pair),
        is_store,
        is_plain: write_back.is_empty() && !is_pair && data.starts_with(['w', 'x']),
    }))
}

/// Such as `lhu a0, 2(s1)`.
fn riscv64(
    mnemonic: &str,
    operands: &str,
    value: impl Fn(&str) -> Result<u64>,
) -> Result<Option<Access>> {
    let len = match mnemonic.trim_start_matches('f') {
        "lb" | "lbu" | "sb" => 1,
        "lh" | "lhu" | "sh" => 2,
        "lw" | "lwu" | "sw" => 4,
        "ld" | "sd" => 8,
        _ => return Ok(None),
    };
    let place = operands.split_once(", ").and_then(|(_, place)| place.split_once('('));
    let (offset, base) = place.context("no base")?;
    Ok(Some(Access {
        address: value(base.trim_end_matches(')'))?.wrapping_add(value(offset)?),
        len,
        is_store: mnemonic.contains('s'),
        is_plain: !mnemonic.starts_with('f'),
    }))
}

/// Such as `mov word ptr [rax + 2*rcx - 4], dx`.
fn x86_64(
    mnemonic: &str,
    operands: &str,
    value: impl Fn(&str) -> Result<u64>,
) -> Result<Vec<Access>> {
    let mut accesses = Vec::new();
    if mnemonic == "nop" || mnemonic.starts_with("prefetch") {
        return Ok(accesses);
    }
    for (position, operand) in operands.split(", ").enumerate() {
        let Some((size, rest)) = operand.split_once(" ptr ") else { continue };
        let inside = rest.split(['[', ']']).nth(1).context("no bracket")?.replace("- ", "+ -");
        let mut address = 0_u64;
        for term in inside.split(" + ") {
            let (scale, term) = term.split_once('*').unwrap_or(("1", term));
            address = address.wrapping_add(value(scale)?.wrapping_mul(value(term)?));
        }
        let sizes = ["byte", "word", "dword", "qword", "xmmword"];
        let size = sizes.iter().position(|&known| size.rsplit(' ').next() == Some(known));
        let only_reads = ["cmp", "test", "bt", "push", "call", "jmp", "mul", "div"];
        accesses.push(Access {
            address,
            len: 1 << size.context("no size")?,
            is_store: position == 0 && !only_reads.contains(&mnemonic),
            // Only the string instructions name this segment.
            is_plain: !operands.contains("es:"),
        });
    }
    Ok(accesses)
}
