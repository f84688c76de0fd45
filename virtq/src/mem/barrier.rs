//! Barriers, by purpose.

use core::sync::atomic::{Ordering, fence};

use crate::wire::Features;

/// Why a barrier is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Barrier {
    /// Between work on buffers or entries and the store that hands them over.
    Release,
    /// Between the load that shows a hand-over and work on what was handed over.
    Acquire,
    /// Between a store of ours and a load of the other side's: either they see ours or we see
    /// theirs.
    Full,
    /// Between stores to memory and the register write that announces them.
    Doorbell,
    /// Between a register access and the memory accesses that depend on it.
    Register,
}

/// Who must see accesses in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarrierScope {
    /// The device is software on another CPU.
    Smp,
    /// The device is hardware.
    Dma,
}

impl BarrierScope {
    /// The scope that a negotiated feature set implies.
    #[inline]
    pub const fn of(features: Features) -> Self {
        if features.contains(Features::ORDER_PLATFORM) { Self::Dma } else { Self::Smp }
    }
}

#[inline(always)]
pub(super) fn issue(barrier: Barrier, scope: BarrierScope) {
    // On x86 these two are no instruction in either scope, so the scope need not be tested.
    let is_free =
        cfg!(target_arch = "x86_64") && matches!(barrier, Barrier::Release | Barrier::Acquire);
    match (barrier, if is_free { BarrierScope::Smp } else { scope }) {
        (Barrier::Release, BarrierScope::Smp) => fence(Ordering::Release),
        (Barrier::Acquire, BarrierScope::Smp) => fence(Ordering::Acquire),
        (Barrier::Full, BarrierScope::Smp) => fence(Ordering::SeqCst),
        _ => device_grade(barrier),
    }
}

/// Rust's fences order CPUs only, so each architecture names its own instructions.
#[inline(always)]
fn device_grade(barrier: Barrier) {
    #[allow(unused_macros)]
    macro_rules! run {
        ($instruction:literal) => {
            // SAFETY: a barrier instruction changes no register and no memory.
            unsafe { core::arch::asm!($instruction, options(nostack, preserves_flags)) }
        };
    }
    cfg_select! {
        target_arch = "x86_64" => {
            // Only a load can pass an earlier store here, and uncached accesses pass nothing.
            match barrier {
                Barrier::Full => run!("mfence"),
                _ => fence(Ordering::AcqRel),
            }
        }
        target_arch = "aarch64" => {
            match barrier {
                Barrier::Doorbell => run!("dmb oshst"),
                Barrier::Acquire => run!("dmb oshld"),
                Barrier::Release | Barrier::Full | Barrier::Register => run!("dmb osh"),
            }
        }
        any(target_arch = "riscv32", target_arch = "riscv64") => {
            match barrier {
                Barrier::Release => run!("fence iorw, ow"),
                Barrier::Acquire => run!("fence ir, iorw"),
                Barrier::Full => run!("fence iorw, iorw"),
                Barrier::Doorbell => run!("fence w, o"),
                Barrier::Register => run!("fence io, rw"),
            }
        }
        all(target_arch = "arm", target_os = "none") => {
            let _ = barrier;
            run!("dmb sy");
        }
        target_arch = "loongarch64" => {
            let _ = barrier;
            run!("dbar 0");
        }
        _ => {
            // The strongest fence also orders devices on x86, PowerPC, s390x and MIPS.
            let _ = barrier;
            fence(Ordering::SeqCst);
        }
    }
}
