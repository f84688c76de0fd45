//! The mistakes that `raw_driver.c` can make, and what counts as a correct diagnosis of each.

/// Why a tool cannot see a mistake.
#[derive(Clone, Copy, PartialEq, Eq, strum::EnumMessage, strum::VariantArray)]
pub enum Limit {
    /// QEMU handles the registers and the status, and tells a back end nothing about this.
    Registers,
    /// QEMU ignores or masks the access, and keeps no record of it.
    NoRecord,
    /// The device accepts this, and the ring that it leaves is valid.
    Tolerated,
    /// The ring is that of a correct driver that polls.
    Polling,
    /// `inspect` reads no buffer, and the device has completed the request.
    Contents,
    /// The mistake is in the driver's own state, and the ring is that of an idle driver.
    Idle,
    /// QEMU kicks each queue as it starts it, so the ring is that of an unused queue.
    Unused,
}

pub struct Mistake {
    /// The driver's options. The first is the mistake's name.
    pub options: &'static str,
    pub description: &'static str,
    /// The driver hangs in the last request, if at all.
    pub request_count: u32,
    /// A report names the cause if it contains one of these.
    pub causes: &'static [&'static str],
    /// Every rule that the driver then breaks. A report of any other is a wrong cause.
    pub rules: &'static [&'static str],
    /// For each of [`Tool`](super::score::Tool)'s variants, why it cannot name the cause.
    pub limits: [Option<Limit>; 4],
}

/// Enough for either ring to wrap before the last request.
pub const LONG_RUN: u32 = 12;

pub const NO_MISTAKE: [Mistake; 2] =
    [define("split", "", LONG_RUN, &[], &[]), define("packed", "", LONG_RUN, &[], &[])];

const fn define(
    options: &'static str,
    description: &'static str,
    request_count: u32,
    causes: &'static [&'static str],
    rules: &'static [&'static str],
) -> Mistake {
    Mistake { options, description, request_count, causes, rules, limits: [None; 4] }
}

impl Mistake {
    const fn hidden_from_machine(mut self, limit: Limit) -> Self {
        self.limits[0] = Some(limit);
        self
    }

    const fn hidden_from_serve(mut self, limit: Limit) -> Self {
        self.limits[1] = Some(limit);
        self
    }

    /// With QEMU's own device.
    const fn hidden_by_qemu(mut self, limit: Limit) -> Self {
        self.limits[2] = Some(limit);
        self
    }

    /// With `serve`'s device.
    const fn hidden_behind_serve(mut self, limit: Limit) -> Self {
        self.limits[3] = Some(limit);
        self
    }

    const fn hidden_from_inspect(self, limit: Limit) -> Self {
        self.hidden_by_qemu(limit).hidden_behind_serve(limit)
    }
}

use Limit::*;

const VIRTUAL: &[&str] = &["likely a virtual address"];
const NOT_ENABLED: &[&str] = &["queue.exists"];

/// The mistakes of each area.
#[rustfmt::skip]
pub const MISTAKES: &[(&str, &[Mistake])] = &[
    ("Handshake", &[
        define("no-acknowledge", "Never sets ACKNOWLEDGE", 1,
            &["set ACKNOWLEDGE (1)", "without ACKNOWLEDGE"], &["init.order"]).hidden_from_serve(Registers),
        define("no-features-ok", "Never sets FEATURES_OK", 1,
            &["FEATURES_OK is clear", "without FEATURES_OK", "FEATURES_OK (8) was never set"], &["init.order", "feat.version-1"]),
        define("no-status-read", "Does not read FEATURES_OK back", 1,
            &["not read back"], &["init.features-ok"]).hidden_from_serve(Registers).hidden_from_inspect(NoRecord),
        define("no-driver-ok", "Never sets DRIVER_OK", 1,
            &["[init.no-early-kick", "set DRIVER_OK (4)"], &["init.no-early-kick"]),
        define("driver-ok-too-early", "Sets DRIVER_OK before it enables the queue", 1,
            &["enabled after DRIVER_OK", "before DRIVER_OK, write"], &["init.order"]).hidden_by_qemu(Tolerated),
        define("status-overwritten", "Writes each status bit without the earlier ones", 1,
            &["add each bit to those already set"], &["status.no-clear", "init.order"]).hidden_from_serve(Registers),
    ]),
    ("Features", &[
        define("no-version-1", "Does not accept VERSION_1", 1,
            &["[feat.version-1"], &["feat.version-1", "init.order"]),
        define("unoffered-feature", "Accepts a feature that is not offered", 1,
            &["[feat.subset"], &["feat.subset", "init.order"]).hidden_from_serve(Registers).hidden_from_inspect(NoRecord),
        define("event-idx-unused", "Accepts EVENT_IDX, and never writes `used_event`", 2,
            &["used_event is still 0"], &[]),
        define("packed-unused", "Accepts RING_PACKED, and builds a split ring", 1,
            &["as split"], &[]),
        define("indirect-not-negotiated", "Uses an indirect table without INDIRECT_DESC", LONG_RUN,
            &["[split.indirect-feature"], &["split.indirect-feature"]),
    ]),
    ("Registers", &[
        define("no-queue-ready", "Never writes QueueReady", 1, &["1 to QueueReady"], NOT_ENABLED),
        define("ready-too-early", "Writes QueueReady before the addresses", 1,
            &["then 1 to QueueReady", "last 1 to QueueReady", "enable a queue last"], &["mmio.ready-lock", "queue.memory"]),
        define("queue-sel-1", "Counts queues from 1 in QueueSel", 1,
            &["queue 1 is set up", "queue 1 is selected", "QueueSel"], NOT_ENABLED),
        define("legacy-registers", "Writes QueuePFN on a modern device", 1,
            &["QueuePFN"], &["mmio.direction", "queue.exists"]),
        define("no-queue-size", "Never writes QueueSize", 1,
            &["the size is 0"], &["split.size"]).hidden_from_serve(Registers).hidden_from_inspect(NoRecord),
        define("queue-size-6", "Gives a split ring 6 entries", 1, &["[split.size"], &["split.size"]),
    ]),
    ("Addresses", &[
        define("ring-virtual", "Gives the ring's virtual addresses", 1,
            &["likely a virtual address", "is not in guest RAM"], &["queue.memory"]),
        define("halves-exchanged", "Exchanges the Low and High address registers", 1,
            &["halves are exchanged", "is not in guest RAM"], &["queue.memory"]),
        define("areas-exchanged", "Exchanges the available and used rings", 1,
            &["rings are swapped"], &["split.used-owner"]),
        define("areas-overlap", "Puts the used ring inside the available ring", 1,
            &["overlaps the"], &["queue.memory"]),
        define("used-misaligned", "Puts the used ring directly after the available ring", 1,
            &["[split.align"], &["split.align"]),
        define("pointer-addresses", "Gives the addresses of its pointers to the areas", 1,
            &["the addresses of the pointers"], &["split.align"]),
        define("ring-elsewhere", "Gives the addresses of other, zeroed memory", 1,
            &["point at zeroed memory"], &[]).hidden_from_serve(Unused),
        define("ring-not-zeroed", "Does not zero the used ring", 1, &["[split.used-init"], &["split.used-init"])
            .hidden_behind_serve(Tolerated),
        define("buffer-virtual", "Gives the buffers' virtual addresses", LONG_RUN, VIRTUAL, &["buffer.address"]),
        define("header-on-stack", "Gives a header's address on a kernel stack", LONG_RUN, VIRTUAL, &["buffer.address"]),
    ]),
    ("Indices", &[
        define("index-not-incremented", "Never increments the available index", 1,
            &["the available index is still 0"], &[]),
        define("index-modulo-size", "Wraps the available index at the queue size", 8,
            &["not at the queue size"], &["split.avail-idx"]),
        define("used-index-modulo-size", "Wraps its copy of the used index at the queue size", 8,
            &["used index wraps at 65536"], &[]).hidden_from_machine(Idle).hidden_from_serve(Idle),
        define("descriptors-leaked", "Never frees a descriptor", 3,
            &["frees each chain"], &[]).hidden_from_machine(Idle).hidden_from_serve(Idle),
        define("index-big-endian", "Writes the available index big-endian", 1,
            &["likely swapped bytes"], &["split.avail-idx"]),
        define("head-is-offset", "Publishes a byte offset as the head", LONG_RUN,
            &["has head 48"], &["split.index-range"]),
        define("head-is-tail", "Publishes the last descriptor as the head", LONG_RUN,
            &["the first is the head"], &["blk.request"]),
        define("next-not-written", "Leaves a `next` field 0", LONG_RUN,
            &["its `next` is wrong"], &["split.chain-total-len", "split.read-first"]),
        define("next-out-of-range", "Links to a descriptor past the table", LONG_RUN,
            &["has next 8"], &["split.index-range"]),
    ]),
    ("Flags", &[
        define("next-on-last", "Leaves NEXT on the last descriptor", LONG_RUN,
            &["the last descriptor of a chain must clear it"], &["split.chain-total-len", "split.read-first"]),
        define("no-next", "Sets NEXT on no descriptor", LONG_RUN, &["but the last has NEXT"], &["blk.request"]),
        define("no-status", "Ends the chain at its data", LONG_RUN,
            &["which is the status", "a status byte follows it"], &["blk.bounds"]).hidden_behind_serve(Contents),
        define("no-write", "Sets WRITE on no descriptor", LONG_RUN, &["a status byte with WRITE"], &["blk.request"]),
        define("status-readable", "Leaves WRITE off the status byte", LONG_RUN, &["set WRITE on it"], &["split.read-first"]),
        define("data-readable", "Leaves WRITE off a read's data", LONG_RUN,
            &["WRITE for a read"], &["blk.request"]).hidden_from_inspect(Contents),
        define("type-swapped", "Gives a read the type of a write", 1,
            &["WRITE for a read", "a read has type 0"], &["blk.request"]).hidden_behind_serve(Contents),
        define("marks-equal packed", "Sets both AVAIL and USED in a packed ring", 1, &["[packed.mark"], &["packed.mark"]),
    ]),
    ("Notifications", &[
        define("no-kick", "Omits a kick", LONG_RUN, &["[queue.kick"], &["queue.kick"]),
        define("kick-queue-1", "Counts queues from 1 in QueueNotify", LONG_RUN,
            &["counted from 0", "the queue's index"], &["queue.exists", "queue.kick"]),
        define("kick-16-bit", "Writes QueueNotify 16 bits wide", LONG_RUN,
            &["[mmio.width", "32 bits to QueueNotify"], &["mmio.width", "queue.kick"]),
    ]),
    ("Interrupts", &[
        define("interrupts-suppressed", "Sets NO_INTERRUPT, and sleeps", 1,
            &["asked for no interrupt", "raised no interrupt"], &[]).hidden_from_serve(Polling),
        define("no-interrupt-ack", "Never writes InterruptACK", 2,
            &["[mmio.irq-unacknowledged", "does not acknowledge it"], &["mmio.irq-unacknowledged"]).hidden_from_serve(Registers),
        define("ack-all-bits", "Writes all ones to InterruptACK", 1,
            &["undefined bits"], &["mmio.irq-ack"]).hidden_from_serve(Registers).hidden_from_inspect(NoRecord),
    ]),
];
