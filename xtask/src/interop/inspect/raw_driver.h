/* The interface between the driver and its platform: guest.c in QEMU, and in_process.rs on the host. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

struct platform {
    const void *context;
    /* Access the virtio-mmio register at `offset`. `width` is in bytes. */
    u32 (*read)(const void *context, u32 offset);
    void (*write)(const void *context, u32 offset, u32 width, u32 value);
    /* Sleeps until the device interrupts. Returns 0 if it never will. */
    int (*wait_for_interrupt)(const void *context);
    /* Called before the last request, so that the device stops polling and a missing kick shows. */
    void (*delay)(void);
    /* Called once the last request has been submitted. */
    void (*report_submitted)(void);
    /* 32 KiB of zeroed DMA memory, and its physical address. */
    void *memory;
    u32 memory_address;
    /* Words that are separated by spaces: `packed`, and the names of the mistakes to make. */
    const char *options;
    u32 request_count;
};

/* Initializes the device and reads from it, one request at a time. Returns whether every read succeeded. */
int run_driver(const struct platform *platform);
