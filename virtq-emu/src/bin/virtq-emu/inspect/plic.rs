//! Finds where a RISC-V PLIC holds back a virtio-mmio device's interrupt.
//!
//! It reads the priority, pending, enable and threshold registers, which have no side effects, and
//! never the claim register.

use anyhow::{Context, Result};
use serde_json::json;

use super::monitor::Monitor;

const QOM_TYPE: &str = "riscv.sifive.plic";

/// The external interrupts of supervisor and machine mode, in `mip`.
const MIP_SEIP: u64 = 1 << 9;
const MIP_MEIP: u64 = 1 << 11;

/// The PLIC's output to one privilege mode of one hart.
struct Target {
    hart: u64,
    mode: char,
    threshold: u32,
}

/// One interrupt source.
struct Source {
    number: u64,
    priority: u32,
    is_pending: bool,
    /// The targets for which it is enabled.
    targets: Vec<Target>,
}

/// Returns why the pending interrupt of the transport at QOM path `proxy` is not handled. `None` if it
/// is not wired to a PLIC, or the registers do not single out a cause.
pub fn diagnose_interrupt(monitor: &mut Monitor, proxy: &str) -> Result<Option<String>> {
    let input = monitor.get_property(proxy, "sysbus-irq[0]")?;
    let Some((path, number)) = input.as_str().and_then(parse_input) else { return Ok(None) };
    if monitor.get_property(path, "type")? != QOM_TYPE {
        return Ok(None);
    }
    let Source { number, priority, is_pending, mut targets } = read_source(monitor, path, number)?;
    let cause = if !is_pending {
        "has been claimed, so the driver's handler was not called, or did not write InterruptACK"
    } else if priority == 0 {
        "has priority 0, which disables it"
    } else if targets.is_empty() {
        "is enabled for no hart: set its bit in the enable word of the hart's context"
    } else if targets.iter().all(|target| target.threshold >= priority) {
        &format!("has priority {priority}, which does not exceed the threshold")
    } else {
        targets.retain(|target| target.threshold < priority);
        &match diagnose_harts(monitor, &targets)? {
            Some(cause) => cause,
            None => return Ok(None),
        }
    };
    Ok(Some(format!("source {number} of the PLIC {cause}")))
}

/// Splits the QOM path of a GPIO input into its device's path and its number.
fn parse_input(path: &str) -> Option<(&str, u64)> {
    let (device, number) = path.strip_suffix(']')?.rsplit_once("/unnamed-gpio-in[")?;
    Some((device, number.parse::<u16>().ok()?.into()))
}

fn read_source(monitor: &mut Monitor, path: &str, number: u64) -> Result<Source> {
    let mut get_number = |path: &str, name: &str| {
        let value = monitor.get_property(path, name)?;
        value.as_u64().with_context(|| format!("the PLIC has no property `{name}`"))
    };
    let base = get_number(&format!("{path}/{QOM_TYPE}[0]"), "addr")?;
    let mut layout = [0; 7];
    let names = "priority-base pending-base enable-base enable-stride context-base context-stride hartid-base";
    for (value, name) in layout.iter_mut().zip(names.split(' ')) {
        *value = u64::from(u32::try_from(get_number(path, name)?)?);
    }
    let [priorities, pending, enables, enable_stride, contexts, context_stride, first_hart] =
        layout;
    // The modes of each hart, as in `M,MS,MS`. Each has a context, in this order.
    let config = monitor.get_property(path, "hart-config")?;
    let harts = config.as_str().unwrap_or_default().split(',').filter(|modes| !modes.is_empty());
    let modes = harts
        .zip(first_hart..)
        .flat_map(|(modes, hart)| modes.chars().map(move |mode| (hart, mode)));

    let mut read_register = |offset: u64| monitor.read_register(base.saturating_add(offset));
    let (word_offset, mask) = (number / 32 * 4, 1 << (number % 32));
    let mut targets = Vec::new();
    for ((hart, mode), context) in modes.zip(0..) {
        if read_register(enables + context * enable_stride + word_offset)? & mask != 0 {
            let threshold = read_register(contexts + context * context_stride)?;
            targets.push(Target { hart, mode, threshold });
        }
    }
    // Before QEMU 8.0, `priority-base` is 4, the register of source 1.
    let priority = read_register((priorities & !4) + 4 * number)?;
    let is_pending = read_register(pending + word_offset)? & mask != 0;
    Ok(Source { number, priority, is_pending, targets })
}

/// Diagnoses a source that is pending and unmasked for `targets`. The PLIC signals them all, unless an
/// earlier claim is incomplete, which none of its registers shows.
fn diagnose_harts(monitor: &mut Monitor, targets: &[Target]) -> Result<Option<String>> {
    // With KVM, QEMU's copy of `mip` is stale.
    if monitor.query::<serde_json::Value>("query-kvm", json!({}))?["enabled"] == true {
        return Ok(None);
    }
    let dump = monitor.execute_hmp("info registers -a")?;
    let is_signaled = |target: &Target| {
        let is_hart = |cpu: &&str| parse_register(cpu, "mhartid") == Some(target.hart);
        let pending = parse_register(dump.split("CPU#").find(is_hart)?, "mip")?;
        Some(pending & if target.mode == 'M' { MIP_MEIP } else { MIP_SEIP } != 0)
    };
    let signals: Option<Vec<_>> = targets.iter().map(is_signaled).collect();
    Ok(signals.zip(targets.first()).map(|(signals, Target { hart, mode, .. })| {
        if signals.contains(&false) {
            return "is blocked by a claim that was never completed: after handling it, write its \
                    number to the claim register"
                .into();
        }
        let controls =
            if *mode == 'M' { "mie.MEIE and mstatus.MIE" } else { "sie.SEIE and sstatus.SIE" };
        format!(
            "is unmasked, and hart {hart} does not take its {mode}-mode external interrupt: check \
             {controls}"
        )
    }))
}

fn parse_register(dump: &str, name: &str) -> Option<u64> {
    let value = dump.split_whitespace().skip_while(|&word| word != name).nth(1)?;
    u64::from_str_radix(value, 16).ok()
}
