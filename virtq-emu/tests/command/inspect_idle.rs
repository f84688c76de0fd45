//! The notes of `inspect --qmp` on a guest that may be hung, although its device owes it nothing.

use std::thread;

use serde_json::{Value, json};

use crate::inspect::build_valid_ring;
use crate::inspect_qmp::{Guest, READY, inspect_guest};

/// Inspects a ring of 8 in which the chains at `heads` are complete. Each has two descriptors, and
/// `heads` is empty for zeroed memory. Returns the output, which must have status 0.
fn inspect_idle_ring(heads: &[u8], mut overrides: Value, replies: Value) -> String {
    let (template, mut memory) = (build_valid_ring(), vec![0; 8192]);
    for (index, &head) in heads.iter().enumerate() {
        let chain = &mut memory[16 * usize::from(head)..][..32];
        chain.copy_from_slice(&template[..32]);
        chain[14] = head + 1;
        memory[0x84 + 2 * (index % 8)] = head;
        memory[0x1004 + 8 * (index % 8)..][..5].copy_from_slice(&[head, 0, 0, 0, 1]);
    }
    (memory[0x82], memory[0x1002]) = (heads.len() as u8, heads.len() as u8);
    for key in ["last-avail-idx", "shadow-avail-idx", "used-idx"] {
        overrides[key] = json!(heads.len());
    }
    let mut guest = Guest::default();
    (guest.memory, guest.replies) = (Some(memory), replies);
    let (code, text) = inspect_guest(guest, READY, overrides);
    assert_eq!(code, 0, "{text}");
    text
}

/// Checks that each case's output has its text in the only note, or has no note. Each takes a second.
fn assert_notes<C: Sync>(cases: &[(C, Option<&str>)], inspect: impl Fn(&C) -> String + Sync) {
    let inspect = &inspect;
    thread::scope(|scope| {
        for (case, expected) in cases {
            scope.spawn(move || {
                let text = inspect(case);
                assert_eq!(text.matches("note: ").count(), expected.iter().count(), "{text}");
                assert!(expected.is_none_or(|words| text.contains(words)), "{expected:?}\n{text}");
            });
        }
    });
}

#[test]
fn a_ring_that_stops_before_its_first_reuse_is_noted() {
    let cases: [(&[u8], _); _] = [
        (&[], Some("point at zeroed memory")),
        (&[0; 7], None),
        (&[0; 8], Some("wraps at 65536")),
        (&[0; 9], None),
        (&[0, 2, 4], None),
        (&[0, 2, 4, 6], Some("frees each chain")),
        (&[0, 2, 0, 2], None),
    ];
    assert_notes(&cases, |heads| inspect_idle_ring(heads, json!({}), Value::Null));
}

#[test]
fn requests_without_data_are_noted() {
    let cases = [
        (("rd", 1023), Some("reads with no data")),
        (("wr", 0), Some("writes with no data")),
        (("wr", 1024), None),
    ];
    assert_notes(&cases, |(kind, len)| {
        let stats = json!({ format!("{kind}_operations"): 2, format!("{kind}_bytes"): len });
        let disks = json!([{ "qdev": "/disk\u{1b}[2J", "stats": stats }]);
        inspect_idle_ring(&[0], json!({}), json!({ "query-blockstats": disks }))
    });
}

#[test]
fn the_plic_shows_where_a_pending_interrupt_stops() {
    const GENERIC_HINT: &str = "enable the line in the interrupt controller";
    // Source 33's priority and pending word, and hart 0's supervisor enable word, threshold and `mip`.
    let cases = [
        (([0, 2, 2, 0, 0], false), Some("source 33 of the PLIC has priority 0")),
        (([1, 2, 4, 0, 0], false), Some("is enabled for no hart")),
        (([1, 2, 2, 1, 0], false), Some("does not exceed the threshold")),
        (([1, 4, 2, 0, 0], false), Some("has been claimed")),
        (([1, 2, 2, 0, 0x80], false), Some("a claim that was never completed")),
        (([1, 2, 2, 0, 0x280], false), Some("hart 0 does not take its S-mode")),
        (([1, 2, 2, 0, 0], true), Some(GENERIC_HINT)),
    ];
    assert_notes(&cases, |&([priority, pending, enable, threshold, mip], has_kvm)| {
        let overrides = json!({
            "isr": 1, "force-legacy": false, "sysbus-irq[0]": "/plic/unnamed-gpio-in[33]",
            "type": "riscv.sifive.plic", "addr": 0xc00_0000, "hart-config": "MS", "hartid-base": 0,
            "priority-base": 0, "pending-base": 0x1000, "enable-base": 0x2000, "enable-stride": 0x80,
            "context-base": 0x20_0000, "context-stride": 0x1000,
        });
        let mut replies = json!({
            "query-kvm": { "enabled": has_kvm },
            "info registers -a": format!("CPU#0\r\n mhartid 00\r\n mip {mip:016x}\r\n"),
        });
        // A read of any other register, such as the claim register, panics in the mock.
        let registers = [
            (0x84, priority),
            (0x1004, pending),
            (0x2004, 0),
            (0x2084, enable),
            (0x20_1000, threshold),
        ];
        for (offset, value) in registers {
            let address = 0xc00_0000 + offset;
            replies[format!("xp /1xw {address:#x}")] =
                json!(format!("{address:x}: {value:#010x}\r\n"));
        }
        inspect_idle_ring(&[0], overrides, replies)
    });
}
