//! The bugs that `cargo xtask fuzz --planted` must find.
//!
//! `fuzz/tests/planted_bugs.rs` includes this file, so it uses only `std`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// The environment variable that holds the index of the enabled bug.
pub const SELECTOR_VARIABLE: &str = "VIRTQ_PLANTED_BUG";

/// A mutation of one expression.
pub struct Bug {
    pub description: &'static str,
    /// The fuzz target that must find it.
    pub target: &'static str,
    path: &'static str,
    /// The expression, which occurs exactly once in the file.
    original: &'static str,
    mutated: &'static str,
}

pub const BUGS: &[Bug] = &[
    Bug {
        description: "The driver drops the high 16 bits of a used id",
        target: "driver",
        path: "virtq/src/queue/ring/split.rs",
        original: "entry.id.get()",
        mutated: "entry.id.get() & 0xffff",
    },
    Bug {
        description: "A rejected request's packed descriptors stay available",
        target: "driver",
        path: "virtq/src/queue/ring/packed.rs",
        original: "self.available.stale_flags()",
        mutated: "self.available.avail_flags()",
    },
    Bug {
        description: "The device reads a packed descriptor's length twice",
        target: "device",
        path: "virtq-emu/src/queue/ring/packed.rs",
        original: "self.ring.len(position)",
        mutated: "self.ring.len(position).min(self.ring.len(position))",
    },
    Bug {
        description: "A buffer may end one byte past its region",
        target: "device",
        path: "virtq-emu/src/memory/window.rs",
        original: "len as u64 <= remaining_len",
        mutated: "len as u64 <= remaining_len + 1",
    },
    Bug {
        description: "The inspector counts the oldest untaken request as taken",
        target: "inspect",
        path: "virtq-emu/src/queue/check/inspect/split.rs",
        original: "newest.end - offset <= untaken_count.into()",
        mutated: "newest.end - offset < untaken_count.into()",
    },
    Bug {
        description: "The event index test is off by one",
        target: "peer",
        path: "virtq/src/mem/split.rs",
        original: "need_event(self.event(side), index, added)",
        mutated: "need_event(self.event(side), index, added + 1)",
    },
    Bug {
        description: "A PCI register's offset is not checked against its capability",
        target: "registers",
        path: "virtq/src/transport/pci/bars.rs",
        original: "self.size().saturating_sub(offset) >= width.bytes()",
        mutated: "true",
    },
    Bug {
        description: "A write does not wait for an abandoned one",
        target: "registers",
        path: "virtq/src/device/ordering.rs",
        original: "self.overlaps(range)",
        mutated: "false",
    },
    Bug {
        description: "Each segment of a direct slice has the first one's address",
        target: "registers",
        path: "virtq/src/dma/direct.rs",
        original: "self.start + offset",
        mutated: "self.start",
    },
    Bug {
        description: "A failed direct call returns while the device holds its slice",
        target: "registers",
        path: "virtq/src/queue/exchange/direct.rs",
        original: "device.poll_until(&mut is_complete)",
        mutated: "true",
    },
    Bug {
        description: "A pipelined copy skips a request that finds the queue full",
        target: "registers",
        path: "virtq/src/drivers/blk/transfer.rs",
        original: "self.window = self.in_flight",
        mutated: "self.job.advance(self.prepared_sectors)",
    },
    Bug {
        description: "A device can be recovered only once",
        target: "registers",
        path: "virtq/src/device/recovery.rs",
        original: "control.setup_count += 1",
        mutated: "control.setup_count += 2",
    },
    Bug {
        description: "The 9P driver does not check a reply's tag",
        target: "registers",
        path: "virtq/src/drivers/ninep/protocol.rs",
        original: "reply.tag == request.tag",
        mutated: "true",
    },
];

/// Returns the new text of each file that changes when every bug is planted in the workspace at `root`.
/// It fails if a bug's expression does not occur exactly once.
pub fn plant_bugs(root: &Path) -> Result<BTreeMap<&'static str, String>, String> {
    let read_file =
        |path| fs::read_to_string(root.join(path)).map_err(|error| format!("{path}: {error}"));
    let mut files = BTreeMap::new();
    for (index, &Bug { description, path, original, mutated, .. }) in BUGS.iter().enumerate() {
        let text = files.remove(path).map_or_else(|| read_file(path), Ok)?;
        let count = text.matches(original).count();
        if count != 1 {
            return Err(format!(
                "{path} has `{original}` {count} times, not once: update \"{description}\" in \
                 xtask/src/fuzz/bugs.rs"
            ));
        }
        let krate = if path.starts_with("virtq/") { "crate" } else { "virtq" };
        let choice =
            format!("(if {krate}::is_planted({index}) {{ {mutated} }} else {{ {original} }})");
        files.insert(path, text.replace(original, &choice));
    }
    let path = "virtq/src/lib.rs";
    let text = read_file(path)?.replacen("#![no_std]", "#![no_std] #![allow(unused_parens)]", 1);
    let selector = format!(
        r#"
/// Whether bug `index` is enabled.
pub fn is_planted(index: usize) -> bool {{
    extern crate std;
    static ENABLED: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("{SELECTOR_VARIABLE}").ok()?.parse().ok());
    *ENABLED == Some(index)
}}
"#
    );
    files.insert(path, text + &selector);
    Ok(files)
}
