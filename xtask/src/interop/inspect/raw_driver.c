/* An interrupt-driven virtio-mmio block driver, as a hobby kernel might have it, for little-endian CPUs.
 * It is correct unless an option selects one of the mistakes that mistakes.rs lists. */

#include "raw_driver.h"

enum { QUEUE_SIZE = 8, NEXT = 1, WRITE = 2, INDIRECT = 4, AVAIL = 1 << 7, USED = 1 << 15 };
enum { NO_INTERRUPT = 1, NO_NOTIFY = 1 };
enum { ACKNOWLEDGE = 1, DRIVER = 2, DRIVER_OK = 4, FEATURES_OK = 8 };
enum { EVENT_IDX = 29, VERSION_1 = 32, RING_PACKED = 34 };
enum {
    MAGIC_VALUE = 0x00, VERSION = 0x04, DEVICE_ID = 0x08, DEVICE_FEATURES = 0x10, DEVICE_FEATURES_SEL = 0x14,
    DRIVER_FEATURES = 0x20, DRIVER_FEATURES_SEL = 0x24, QUEUE_SEL = 0x30, QUEUE_SIZE_REGISTER = 0x38,
    QUEUE_PFN = 0x40, QUEUE_READY = 0x44, QUEUE_NOTIFY = 0x50, INTERRUPT_STATUS = 0x60, INTERRUPT_ACK = 0x64,
    STATUS = 0x70, QUEUE_DESC = 0x80, QUEUE_DRIVER = 0x90, QUEUE_DEVICE = 0xa0,
};

/* The last two words are flags and next in a split ring, and id and flags in a packed one. */
struct descriptor { u64 address; u32 len; u16 words[2]; };

/* Each area has a page of its own. */
struct memory {
    struct descriptor descriptors[256];
    struct { u16 flags, index, ring[2046]; } available;
    struct { u16 flags, index; struct { u32 id, len; } ring[511]; u32 padding; } used;
    struct descriptor table[3];
    struct { u32 type, reserved; u64 sector; } header;
    u8 data[8192], status;
};

#define MEMORY ((volatile struct memory *)platform->memory)
#define PHYSICAL(field) ((u64)platform->memory_address + __builtin_offsetof(struct memory, field))
#define READ(offset) platform->read(platform->context, offset)
#define WRITE_REGISTER(offset, value) platform->write(platform->context, offset, 4, value)
#define HAS(option) has_word(platform->options, option)

/* The offset at which a 32-bit kernel maps physical memory, and an address on a RISC-V kernel stack. */
static const u64 KERNEL_OFFSET = 0xc0000000, STACK_ADDRESS = 0x3fffffdef0;

static int has_word(const char *text, const char *word) {
    for (char previous = ' '; *text; previous = *text++) {
        u32 len = 0;
        while (word[len] && word[len] == text[len]) len++;
        if (previous == ' ' && !word[len] && (!text[len] || text[len] == ' ')) return 1;
    }
    return 0;
}

static void add_status(const struct platform *platform, u32 *status, u32 bit) {
    *status = HAS("status-overwritten") ? bit : *status | bit;
    WRITE_REGISTER(STATUS, *status);
}

static void write_features(const struct platform *platform) {
    u64 features = HAS("no-version-1") ? 0 : 1ull << VERSION_1;
    if (HAS("packed") || HAS("packed-unused")) features |= 1ull << RING_PACKED;
    if (HAS("event-idx-unused")) features |= 1 << EVENT_IDX;
    for (u32 word = 0; word < 2; word++) {
        WRITE_REGISTER(DEVICE_FEATURES_SEL, word);
        u32 accepted = READ(DEVICE_FEATURES) & (u32)(features >> 32 * word);
        WRITE_REGISTER(DRIVER_FEATURES_SEL, word);
        WRITE_REGISTER(DRIVER_FEATURES, accepted | (HAS("unoffered-feature") && word == 0) << 23);
    }
}

static void write_address(const struct platform *platform, u32 offset, u64 address) {
    if (HAS("ring-virtual")) address += KERNEL_OFFSET;
    if (HAS("ring-elsewhere")) address += 0x10000;
    if (HAS("halves-exchanged")) address = address << 32 | address >> 32;
    WRITE_REGISTER(offset, (u32)address);
    WRITE_REGISTER(offset + 4, address >> 32);
}

static void enable_queue(const struct platform *platform) {
    if (HAS("ring-not-zeroed"))
        for (u32 offset = 0; offset < sizeof MEMORY->used; offset++) ((volatile u8 *)&MEMORY->used)[offset] = 5;
    if (HAS("interrupts-suppressed")) MEMORY->available.flags = NO_INTERRUPT;
    WRITE_REGISTER(QUEUE_SEL, HAS("queue-sel-1"));
    if (!HAS("no-queue-size")) WRITE_REGISTER(QUEUE_SIZE_REGISTER, HAS("queue-size-6") ? 6 : QUEUE_SIZE);
    if (HAS("legacy-registers")) return WRITE_REGISTER(QUEUE_PFN, PHYSICAL(descriptors) >> 12);
    if (HAS("ready-too-early")) WRITE_REGISTER(QUEUE_READY, 1);
    u64 available = PHYSICAL(available), used = PHYSICAL(used);
    if (HAS("used-misaligned")) used = PHYSICAL(available.ring[QUEUE_SIZE + 1]);
    if (HAS("areas-overlap")) used = PHYSICAL(available.ring[2]);
    u64 descriptors = PHYSICAL(descriptors);
    if (HAS("pointer-addresses")) descriptors = PHYSICAL(header) + 8, available = descriptors + 8, used = available + 8;
    write_address(platform, QUEUE_DESC, descriptors);
    write_address(platform, QUEUE_DRIVER, HAS("areas-exchanged") ? used : available);
    write_address(platform, QUEUE_DEVICE, HAS("areas-exchanged") ? available : used);
    if (!HAS("no-queue-ready") && !HAS("ready-too-early")) WRITE_REGISTER(QUEUE_READY, 1);
}

static int initialize_device(const struct platform *platform) {
    if (READ(MAGIC_VALUE) != 0x74726976 || READ(VERSION) != 2 || READ(DEVICE_ID) != 2) return 0;
    u32 status = 0;
    WRITE_REGISTER(STATUS, 0);
    while (READ(STATUS) != 0) {}
    if (!HAS("no-acknowledge")) add_status(platform, &status, ACKNOWLEDGE);
    add_status(platform, &status, DRIVER);
    write_features(platform);
    if (!HAS("no-features-ok")) add_status(platform, &status, FEATURES_OK);
    /* A driver would give up on a refusal. This one continues, so that each tool sees what follows. */
    if (!HAS("no-status-read")) READ(STATUS);
    if (HAS("driver-ok-too-early")) add_status(platform, &status, DRIVER_OK);
    enable_queue(platform);
    if (!HAS("no-driver-ok") && !HAS("driver-ok-too-early")) add_status(platform, &status, DRIVER_OK);
    return 1;
}

/* Whether the mistake `option` applies to request `number`. Only the last request is malformed. */
#define IS_LAST_WITH(option) (number + 1 == platform->request_count && HAS(option))

/* Returns descriptor `part` of a read, in the split format. */
static struct descriptor build_descriptor(const struct platform *platform, u32 number, u32 part) {
    struct descriptor parts[] = {
        {PHYSICAL(header), sizeof MEMORY->header, {NEXT, 1}},
        {PHYSICAL(data), sizeof MEMORY->data, {NEXT | WRITE, 2}},
        {PHYSICAL(status), 1, {WRITE, 0}},
    };
    if (IS_LAST_WITH("header-on-stack")) parts[0].address = STACK_ADDRESS;
    if (IS_LAST_WITH("buffer-virtual")) parts[part].address += KERNEL_OFFSET;
    if (IS_LAST_WITH("next-out-of-range")) parts[1].words[1] = QUEUE_SIZE;
    if (IS_LAST_WITH("next-not-written")) parts[1].words[1] = 0;
    if (IS_LAST_WITH("no-status")) parts[1].words[0] &= ~NEXT;
    if (IS_LAST_WITH("next-on-last")) parts[2].words[0] |= NEXT;
    if (IS_LAST_WITH("no-next")) parts[part].words[0] &= ~NEXT;
    if (IS_LAST_WITH("no-write")) parts[part].words[0] &= ~WRITE;
    if (IS_LAST_WITH("status-readable")) parts[2].words[0] &= ~WRITE;
    if (IS_LAST_WITH("data-readable")) parts[1].words[0] &= ~WRITE;
    return parts[part];
}

static void submit_split(const struct platform *platform, u32 number) {
    int is_indirect = IS_LAST_WITH("indirect-not-negotiated");
    u16 head = HAS("descriptors-leaked") ? 3 * number : 0;
    if (head + 3 > QUEUE_SIZE) return;
    for (u32 part = 0; part < 3; part++) {
        struct descriptor descriptor = build_descriptor(platform, number, part);
        descriptor.words[1] += head;
        (is_indirect ? MEMORY->table : MEMORY->descriptors)[head + part] = descriptor;
    }
    if (is_indirect) MEMORY->descriptors[0] = (struct descriptor){PHYSICAL(table), sizeof MEMORY->table, {INDIRECT}};
    if (IS_LAST_WITH("head-is-tail")) head = 2;
    if (IS_LAST_WITH("head-is-offset")) head = 3 * sizeof(struct descriptor);
    MEMORY->available.ring[number % QUEUE_SIZE] = head;
    u16 index = number + 1;
    if (HAS("index-modulo-size")) index %= QUEUE_SIZE;
    if (HAS("index-big-endian")) index = __builtin_bswap16(index);
    __sync_synchronize();
    if (!HAS("index-not-incremented")) MEMORY->available.index = index;
}

/* Returns whether the wrap counter is 1 at `position`, which counts descriptors from the first one. */
static int get_wrap_counter(u32 position) { return position / QUEUE_SIZE % 2 == 0; }

static void submit_packed(const struct platform *platform, u32 number) {
    for (int part = 2; part >= 0; part--) {
        u32 position = 3 * number + part;
        struct descriptor split = build_descriptor(platform, number, part);
        u16 marks = get_wrap_counter(position) ? AVAIL : USED;
        if (HAS("marks-equal")) marks = AVAIL | USED;
        volatile struct descriptor *slot = &MEMORY->descriptors[position % QUEUE_SIZE];
        slot->address = split.address, slot->len = split.len, slot->words[0] = 0;
        __sync_synchronize();
        slot->words[1] = split.words[0] | marks;
    }
}

static void kick_queue(const struct platform *platform, u32 number) {
    __sync_synchronize();
    if (IS_LAST_WITH("no-kick")) return;
    platform->write(platform->context, QUEUE_NOTIFY, IS_LAST_WITH("kick-16-bit") ? 2 : 4, IS_LAST_WITH("kick-queue-1"));
}

static int is_complete(const struct platform *platform, u32 number) {
    if (HAS("used-index-modulo-size")) return MEMORY->used.index == (number + 1) % QUEUE_SIZE;
    if (!HAS("packed")) return MEMORY->used.index == number + 1;
    u16 marks = MEMORY->descriptors[3 * number % QUEUE_SIZE].words[1] & (AVAIL | USED);
    return marks == (get_wrap_counter(3 * number) ? AVAIL | USED : 0);
}

static int wait_for_completion(const struct platform *platform, u32 number) {
    do {
        if (!platform->wait_for_interrupt(platform->context)) return 0;
        u32 causes = READ(INTERRUPT_STATUS);
        if (!HAS("no-interrupt-ack")) WRITE_REGISTER(INTERRUPT_ACK, HAS("ack-all-bits") ? ~0u : causes);
    } while (!is_complete(platform, number));
    __sync_synchronize();
    return MEMORY->status == 0;
}

int run_driver(const struct platform *platform) {
    if (!initialize_device(platform)) return 0;
    for (u32 number = 0; number < platform->request_count; number++) {
        int is_last = number + 1 == platform->request_count;
        if (is_last && number != 0) {
            while (MEMORY->used.flags == NO_NOTIFY) platform->delay();
            platform->delay();
        }
        MEMORY->header.type = HAS("type-swapped"), MEMORY->header.sector = number, MEMORY->status = 0xff;
        (HAS("packed") ? submit_packed : submit_split)(platform, number);
        kick_queue(platform, number);
        if (is_last) platform->report_submitted();
        if (!wait_for_completion(platform, number)) return 0;
    }
    return 1;
}
