/* Runs raw_driver.c as a 32-bit multiboot kernel on QEMU's microvm, with the device on virtio-mmio-bus.0.
 * The command line is the kernel's name, the number of requests, and the driver's options. */

#include "raw_driver.h"

enum { REGISTERS = 0xfeb00000, DEVICE_IRQ = 5, IRQ_BASE_VECTOR = 32, MEMORY_ADDRESS = 0x200000 };

__asm__(".pushsection .text; .balign 4; .long 0x1badb002, 0, -0x1badb002\n"
        ".globl _start; _start: mov $0x180000, %esp; push 16(%ebx); call start_kernel; 1: hlt; jmp 1b\n"
        /* It returns with interrupts disabled, so each sleep takes exactly one. */
        "handle_interrupt: andl $~0x200, 8(%esp); iret; .popsection");
void handle_interrupt(void);

static void write_port(u16 port, u8 value) { __asm__ volatile("outb %0, %1" ::"a"(value), "d"(port)); }

static void print_text(const char *text) {
    while (*text) write_port(0x3f8, *text++);
}

static void route_interrupt(void) {
    static u64 gates[IRQ_BASE_VECTOR + 8];
    u32 handler = (u32)handle_interrupt;
    u16 selector;
    __asm__("mov %%cs, %0" : "=r"(selector));
    for (u32 irq = 0; irq < 8; irq++)
        gates[IRQ_BASE_VECTOR + irq] = (u64)(handler >> 16 << 16 | 0x8e00) << 32 | selector << 16 | (u16)handler;
    struct __attribute__((packed)) { u16 limit; u64 *base; } table = {sizeof gates - 1, gates};
    __asm__ volatile("lidt %0" ::"m"(table) : "memory");
    /* The PIC is edge-triggered with automatic EOI, and reaches the CPU through the local APIC's LINT0. */
    write_port(0x20, 0x11);
    const u8 words[] = {IRQ_BASE_VECTOR, 4, 3, (u8) ~(1 << DEVICE_IRQ)};
    for (u32 index = 0; index < sizeof words; index++) write_port(0x21, words[index]);
    *(volatile u32 *)0xfee000f0 = 0x1ff;
    *(volatile u32 *)0xfee00350 = 0x700;
}

static u32 read_register(const void *base, u32 offset) { return *(volatile u32 *)(base + offset); }

static void write_register(const void *base, u32 offset, u32 width, u32 value) {
    if (width == 2) *(volatile u16 *)(base + offset) = value;
    else *(volatile u32 *)(base + offset) = value;
}

static int wait_for_interrupt(const void *base) {
    __asm__ volatile("sti; hlt" ::: "memory");
    return 1;
}

/* Sleeps for 100 ms on the local APIC's timer. */
static void delay(void) {
    *(volatile u32 *)0xfee00320 = IRQ_BASE_VECTOR;
    *(volatile u32 *)0xfee00380 = 50000000;
    wait_for_interrupt(0);
    *(volatile u32 *)0xfee000b0 = 0;
}

static void report_submitted(void) { print_text("submitted\n"); }

void start_kernel(const char *options) {
    while (*options++ != ' ') {}
    u32 request_count = 0;
    while (*options >= '0' && *options <= '9') request_count = 10 * request_count + *options++ - '0';
    route_interrupt();
    struct platform platform = {
        (void *)REGISTERS, read_register, write_register, wait_for_interrupt, delay, report_submitted,
        (void *)MEMORY_ADDRESS, MEMORY_ADDRESS, options, request_count,
    };
    print_text(run_driver(&platform) ? "succeeded\n" : "failed\n");
}
