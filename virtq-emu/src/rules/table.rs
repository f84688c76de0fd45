//! Every rule that the emulator can report.

/// A requirement on drivers.
#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    /// A name that does not change between releases.
    pub id: &'static str,
    /// Its section in virtio 1.4, or `""` for a rule that is not in the standard.
    pub section: &'static str,
    /// The rule, in a sentence.
    pub summary: &'static str,
}

macro_rules! rules {
    ($($name:ident = $id:literal, $section:literal, $summary:literal;)+) => {
        $(
            #[doc = $summary]
            pub const $name: &Rule = &Rule { id: $id, section: $section, summary: $summary };
        )+

        /// Every rule.
        pub const ALL: &[&Rule] = &[$($name),+];
    };
}

rules! {
    INIT_ORDER = "init.order", "3.1.1", "The handshake goes ACKNOWLEDGE, DRIVER, features, FEATURES_OK, queues, DRIVER_OK.";
    INIT_FEATURES_OK = "init.features-ok", "3.1.1", "FEATURES_OK is read back once it is set, and features do not change after it.";
    INIT_CONFIG_EARLY = "init.config-early", "3.1.1", "The configuration is not written before FEATURES_OK.";
    INIT_NO_EARLY_KICK = "init.no-early-kick", "3.1.1", "No queue is kicked before DRIVER_OK.";
    STATUS_NO_CLEAR = "status.no-clear", "2.1.1", "Only a reset clears status bits, and one follows FAILED.";
    RESET_DONE = "reset.done", "2.4.2", "A reset is over only when the status reads 0.";
    FEAT_SUBSET = "feat.subset", "2.2.1", "The driver accepts only features that are offered.";
    FEAT_DEPENDENCY = "feat.dependency", "2.2.1", "The driver accepts a feature only with the features that it requires.";
    FEAT_VERSION_1 = "feat.version-1", "6.1", "The driver accepts VERSION_1 when it is offered.";
    CONFIG_OPTIONAL = "config.optional", "2.5.1", "An optional configuration field is used only if its feature is offered.";
    CONFIG_WIDTH = "config.width", "4.1.3.1, 4.2.2.2", "Each configuration field takes accesses of its own width, and a 64-bit one takes two of 32.";
    LEGACY_INIT = "legacy.init", "3.1.2", "The handshake with a legacy device skips FEATURES_OK.";
    QUEUE_EXISTS = "queue.exists", "2.6", "The driver sets up only queues that exist, and kicks only queues that are set up.";
    QUEUE_MEMORY = "queue.memory", "2.6", "A queue's areas lie in guest memory, each in one piece, and do not overlap.";
    QUEUE_HEAD_IN_FLIGHT = "queue.head-in-flight", "3.3.1", "A request is not offered again while the device holds it.";
    QUEUE_KICK = "queue.kick", "2.7.10.1", "The driver kicks after offering requests, unless the device has asked it not to.";
    CLEANUP_EXPOSED = "cleanup.exposed", "3.3.1", "A split chain's descriptors and available entry are not modified while it is in flight.";
    BUFFER_ADDRESS = "buffer.address", "2.6", "Every buffer lies in guest memory.";
    BUFFER_OVER_RING = "buffer.over-ring", "2.7.5.1", "No writable buffer overlaps its queue's areas.";
    SPLIT_SIZE = "split.size", "2.7", "A split queue's size is a power of two, within the device's limit.";
    SPLIT_ALIGN = "split.align", "2.7.1", "The descriptor table is aligned to 16, the available ring to 2 and the used ring to 4.";
    SPLIT_INDEX_RANGE = "split.index-range", "2.7.5", "Heads and `next` fields name entries of their table.";
    SPLIT_READ_FIRST = "split.read-first", "2.7.4.2", "Readable descriptors come before writable ones.";
    SPLIT_CHAIN_TOTAL_LEN = "split.chain-total-len", "2.7.5.2", "A chain totals at most 2^32 bytes, and so has no loop.";
    SPLIT_CHAIN_COUNT = "split.chain-count", "2.7.5.3.1", "A chain has no more descriptors than the queue has entries.";
    SPLIT_INDIRECT_FEATURE = "split.indirect-feature", "2.7.5.3.1", "INDIRECT is set only if INDIRECT_DESC was negotiated.";
    SPLIT_INDIRECT_NESTED = "split.indirect-nested", "2.7.5.3.1", "No descriptor in an indirect table has INDIRECT.";
    SPLIT_INDIRECT_NEXT = "split.indirect-next", "2.7.5.3.1", "No descriptor has both INDIRECT and NEXT.";
    SPLIT_INDIRECT_TABLE = "split.indirect-table", "2.7.5.3", "An indirect table is one or more whole descriptors.";
    SPLIT_AVAIL_IDX = "split.avail-idx", "2.7.6.1", "The available index never goes back, nor offers more than the queue holds.";
    SPLIT_USED_OWNER = "split.used-owner", "2.7.8", "Only the device writes the used ring, so the driver and device areas are not exchanged.";
    SPLIT_USED_INIT = "split.used-init", "2.7.10.1", "The used ring starts zeroed.";
    SPLIT_FLAG_VALUES = "split.flag-values", "2.7.7.1", "The available ring's flags are 0 or 1, and always 0 with EVENT_IDX.";
    PACKED_SIZE = "packed.size", "2.8.10.1", "A packed queue's size is from 1 to the device's limit.";
    PACKED_ALIGN = "packed.align", "2.8.11", "The ring is aligned to 16, and each event word to 4.";
    PACKED_CHAIN_COUNT = "packed.chain-count", "2.8.17", "A chain fits the free part of the ring, with readable descriptors first.";
    PACKED_HEAD_LAST = "packed.head-last", "2.8.17", "A chain's first descriptor is made available after all its others.";
    PACKED_INDIRECT = "packed.indirect", "2.8.19", "INDIRECT needs INDIRECT_DESC and is never part of a chain, and a table's entries have only WRITE.";
    PACKED_INDIRECT_TABLE = "packed.indirect-table", "2.8.7", "An indirect table is one or more whole descriptors.";
    PACKED_MARK = "packed.mark", "2.8.1", "A descriptor is offered with AVAIL equal to the wrap counter, and USED its inverse.";
    PACKED_DRIVER_OWNS = "packed.driver-owns", "2.8.16", "A packed chain's descriptors are not modified while it is in flight.";
    PACKED_EVENT_AREAS = "packed.event-areas", "2.8.10", "The device's event word starts zeroed.";
    PACKED_EVENT_DESC = "packed.event-desc", "2.8.10", "The driver's event word has a defined mode, and names a slot only with EVENT_IDX.";
    INORDER_SPLIT_NEXT = "inorder.split-next", "2.7.5.2", "With IN_ORDER, a split ring's descriptors are taken in table order.";
    INORDER_SPLIT_INDIRECT = "inorder.split-indirect", "2.7.5.3.1", "With IN_ORDER, `next` in an indirect table runs 1, 2, 3 and so on.";
    NOTIFY_DATA = "notify.data", "4.2.3.3", "Without NOTIFICATION_DATA, a kick is the queue's index alone.";
    NOTIFY_SPLIT = "notify.split", "2.9", "With NOTIFICATION_DATA, a split ring's kick carries the available index.";
    NOTIFY_PACKED = "notify.packed", "2.8.16", "With NOTIFICATION_DATA, a packed ring's kick carries the next slot and its wrap counter.";
    QRESET_REGISTER = "qreset.register", "4.2.2", "A queue is reset alone only if RING_RESET was negotiated.";
    QRESET_VERIFY = "qreset.verify", "2.6.1.1.2", "A queue's reset is seen to be done before the queue is enabled again.";
    MMIO_PROBE = "mmio.probe", "4.2.3.1.1", "MagicValue, Version and DeviceID are read before any other register is used.";
    MMIO_WIDTH = "mmio.width", "4.2.2.2", "Registers take aligned 32-bit accesses, and a configuration access is aligned to its width.";
    MMIO_DIRECTION = "mmio.direction", "4.2.2.2", "Only defined registers are used, each in a direction that it has.";
    MMIO_FEATURE_SEL = "mmio.feature-sel", "4.2.2.2", "A selector is written before its feature register is used.";
    MMIO_IRQ_UNACKNOWLEDGED = "mmio.irq-unacknowledged", "4.2.2.2", "A driver that handles an interrupt writes its bits to InterruptACK.";
    MMIO_IRQ_ACK = "mmio.irq-ack", "4.2.2.2", "An acknowledgement follows a read of InterruptStatus, and has no undefined bits.";
    MMIO_READY_LOCK = "mmio.ready-lock", "4.2.2.2", "A queue's size and addresses stay as they are until QueueReady is read back as 0.";
    MMIO_V1_QUEUE = "mmio.v1-queue", "4.2.4", "A legacy queue's page size and alignment are written first, and are powers of two.";
    PCI_COMMAND = "pci.command", "4.1", "The command register enables each BAR before it is used, and bus mastering before DRIVER_OK.";
    PCI_WIDTH = "pci.width", "4.1.3.1", "Each field takes aligned accesses of its own width, and a 64-bit one takes two of 32.";
    PCI_REGISTER = "pci.register", "4.1.4", "Accesses stay within the structures that the device has, and doorbells are not read.";
    PCI_CAP_LEN = "pci.cap-len", "4.1.4.1", "No virtio capability is written, except PCI_CFG.";
    PCI_RESET = "pci.reset", "4.1.4.3.2", "After a reset, the status is read as 0 before it is written again.";
    PCI_READONLY = "pci.readonly", "4.1.4.3.2", "Read-only fields are not written.";
    PCI_QUEUE_SIZE = "pci.queue-size", "4.1.4.3.2", "A queue's size is written as a power of two, or if packed as anything but 0.";
    PCI_ENABLE = "pci.enable", "4.1.4.3.2", "On the modern interface, a queue is enabled after its other fields are set, and only by writing 1.";
    PCI_NOTIFY_ADDR = "pci.notify-addr", "4.1.4.4", "A kick goes to its own queue's doorbell.";
    PCI_CFG_WINDOW = "pci.cfg-window", "4.1.4.9.2", "The PCI_CFG window shows 1, 2 or 4 aligned bytes of a virtio structure.";
    PCI_MSIX_MAP = "pci.msix-map", "4.1.5.1.2.2", "An event's vector lies within the MSI-X table, and is read back.";
    PCI_NOTIFY_WIDTH = "pci.notify-width", "4.1.5.2.1", "A kick is 16 bits wide, or 32 with NOTIFICATION_DATA.";
    NET_HEADER = "net.header", "5.1.9", "A transmit buffer is all readable and a receive buffer all writable, and each holds a header.";
    NET_TX = "net.tx", "5.1.9.2.1", "A sent header has no buffer count, and no flag or segmentation that was not negotiated.";
    NET_TX_CHECKSUM = "net.tx-csum", "5.1.9.2.1", "A checksum that is left to the device lies within its frame.";
    NET_TX_GSO = "net.tx-gso", "5.1.9.2.1", "A frame to segment is TCP of its `gso_type`, with a `gso_size`, and with a partial checksum that holds the pseudo-header's sum.";
    NET_CONFIG = "net.config", "5.1.4.2", "The configuration is not written, except for `mac` on a legacy device.";
    NET_RX_SIZE = "net.rx-size", "5.1.4.2", "If MTU was negotiated, the receive buffers can hold a frame of the MTU.";
    NET_MTU = "net.mtu", "5.1.4.2", "A sent frame has an Ethernet header. If MTU was negotiated, one without segmentation has no more payload than the MTU.";
    NET_CONTROL = "net.control", "5.1.9.5", "A command has its feature, the data that it needs, and a writable byte for the acknowledgement.";
    NET_PAIRS = "net.pairs", "5.1.9.5.6.1", "Queues are set up before VQ_PAIRS_SET enables them, and frames are sent only on enabled pairs.";
    NET_FRAMING = "net.framing", "5.1.9.8", "On a legacy device without ANY_LAYOUT, the header has a descriptor of its own.";
    BLK_REQUEST = "blk.request", "5.2.6", "A block request is a 16-byte header, data, and a writable status byte.";
    BLK_BOUNDS = "blk.bounds", "5.2.6.1", "Reads and writes cover whole sectors within the capacity.";
    BLK_FLUSH = "blk.flush", "5.2.6.1", "A flush has sector 0.";
    CONSOLE_DIRECTION = "console.direction", "5.3.6.1", "A console's receive buffers are writable, and its transmit buffers are readable.";
    CONSOLE_CONTROL = "console.control", "5.3.6.2", "A control message is 8 bytes, with an event that drivers send, a value of 0 or 1, and a port within the limit.";
    CONSOLE_PORT_OPEN = "console.port-open", "5.3.6.2.2", "CONSOLE_PORT is answered by PORT_OPEN with value 1.";
    CONSOLE_DEVICE_READY = "console.device-ready", "5.3.6.2.2", "DEVICE_READY is the first control message.";
    RNG_REQUEST = "rng.request", "5.4.6.1", "An entropy request is writable, with a capacity of at least one byte.";
    INPUT_QUERY = "input.query", "5.8.5.1", "Of an input device's configuration, only `select` and `subsel` are written.";
    INPUT_SELECT = "input.select", "5.8.5.1", "Each query writes both `select` and `subsel`.";
    INPUT_EVENTS = "input.events", "5.8.6.1", "An event buffer is writable and a status buffer readable, and each holds 8 bytes.";
    NINEP_REQUEST = "9p.request", "5", "A request's readable bytes are one 9P message, whose size field is its length. The standard has only the device id, so this is what Linux and QEMU do.";
    NINEP_REPLY_ROOM = "9p.reply-room", "5", "A request's writable bytes hold its whole reply, as QEMU demands.";
    FS_CONFIG = "fs.config", "5.11.4.1", "A file system device's configuration is not written.";
    FS_REQUEST = "fs.request", "5.11.6.1", "A request's readable bytes are one FUSE message, whose `len` is its length.";
    FS_REPLY_CAPACITY = "fs.reply-capacity", "5.11.6.1", "A request's writable bytes hold its whole reply.";
    FS_SESSION = "fs.session", "5.11.5, 5.11.6.1", "The first request is FUSE_INIT, and later ones have its byte order.";
    FS_HIPRIO = "fs.hiprio", "5.11.6.2.2", "FORGET, BATCH_FORGET and INTERRUPT go on the high-priority queue, and no other request does.";
    BALLOON_CONFIG = "balloon.config", "5.5.4", "`num_pages` is not written.";
    BALLOON_PFN = "balloon.pfn", "5.5.6", "An inflate or deflate request is a readable array of 32-bit numbers, each the guest-physical address of RAM divided by 4096.";
    BALLOON_ACK = "balloon.ack", "5.5.6.1", "A page is inflated once, and deflated only after that completes. With MUST_TELL_HOST, it is not written in between.";
    BALLOON_STATS = "balloon.stats", "5.5.6.3.1", "A statistics buffer is a readable array of 10-byte entries.";
    BALLOON_REPORT = "balloon.report", "5.5.6.7", "A report of free pages is writable buffers of whole pages.";
    RTC_REQUEST = "rtc.request", "5.23.6.1", "A clock request is whole, and has writable bytes for its whole response.";
    RTC_RESERVED = "rtc.reserved", "5.23.6.1", "A clock request's reserved fields and undefined flags are zero.";
    RTC_COUNTER = "rtc.counter", "5.23.6.4.1, 5.23.6.5.1", "`hw_counter` is a defined counter, or from 0xf0 to 0xfe.";
    RTC_ALARM = "rtc.alarm", "5.23.6.6", "Alarm requests need the ALARM feature. An alarm buffer is all writable, and holds 16 bytes.";
    VSOCK_BUFFERS = "vsock.buffers", "5.10.6.4", "A transmit buffer is all readable and holds a header. Receive and event buffers are all writable, with capacity for a header and payload, or for an event.";
    VSOCK_PACKET = "vsock.packet", "5.10.6", "A packet has a known op, and a length that its buffer holds. Only data has a payload.";
    VSOCK_CID = "vsock.cid", "5.10.6.4.1", "A packet comes from the guest's CID, and the upper halves of both its CIDs are 0.";
    VSOCK_CREDIT = "vsock.credit", "5.10.6.3.1", "Data fits the peer's credit, and every packet of a stream has a valid `fwd_cnt`.";
    VSOCK_TYPE = "vsock.type", "5.10.6.4.1", "A packet has a negotiated socket type, and one that is received with an unknown type is answered by RST.";
    VSOCK_TRANSPORT_RESET = "vsock.transport-reset", "5.10.6.7.1", "After TRANSPORT_RESET, the driver reads `guest_cid` again and shuts down its connections.";
    VSOCK_STATE = "vsock.state", "5.10.6.5", "A connection has one request and one response, and carries data only from then until its sender shuts down.";
    GPU_EVENTS = "gpu.events", "5.7.4.1", "`events_read` is never written.";
    GPU_REQUEST = "gpu.request", "5.7.6.7", "A display command is one that was negotiated, whole, in its own queue, and with capacity for its response.";
    GPU_RESOURCE = "gpu.resource", "5.7.6.8", "A new resource has a free id, a format and a size, and other commands name one that exists.";
    GPU_BACKING = "gpu.backing", "5.7.6.8", "A resource has one backing at a time, which lies in guest memory and covers each transfer.";
    GPU_AREA = "gpu.area", "5.7.6.8", "A rectangle lies within its resource, and a scanout's is not empty.";
    GPU_SCANOUT = "gpu.scanout", "5.7.4.1", "A scanout's number is below `num_scanouts`.";
    GPU_CURSOR = "gpu.cursor", "5.7.6.6", "A cursor's resource is 64x64, and is filled before it is used.";
    GPU_CURSOR_FENCE = "gpu.cursor-fence", "5.7.6.6", "The transfer that fills a cursor's resource is fenced.";
    SND_REQUEST = "snd.request", "5.14.6", "A control request has a defined code and its whole struct, and capacity for its whole response.";
    SND_ID = "snd.id", "5.14.6.2", "A message names only jacks, streams and channel maps that the configuration counts.";
    SND_STATE = "snd.state", "5.14.6.6.1", "A stream's requests go SET_PARAMS, PREPARE, START, STOP, RELEASE, and its periods follow PREPARE.";
    SND_PARAMS = "snd.params", "5.14.6.6.3.2", "Parameters are ones that the stream offers, with zero padding, and `period_bytes` divides `buffer_bytes`.";
    SND_IO = "snd.io", "5.14.6.8", "An I/O message is a stream id, whole frames in the direction of its stream and its queue, and a writable 8-byte status.";
    SND_EVENTS = "snd.events", "5.14.5.1", "An event buffer is all writable, and holds 8 bytes.";
    BLK_ID = "blk.id", "5.2.6.1", "A request for the id has exactly 20 writable bytes of data.";
    BLK_DISCARD = "blk.discard", "5.2.6.1", "A discard or a write of zeroes has whole ranges within the device's limits, and only the flags that it defines.";
    BLK_LIMITS = "blk.limits", "5.2.3", "A transfer keeps to `size_max`, `seg_max` and `blk_size`, if their features were negotiated.";
    LEGACY_FRAMING = "legacy.framing", "5.2.6.4", "Without ANY_LAYOUT, a legacy block request's header and status each have a descriptor of their own.";
}
