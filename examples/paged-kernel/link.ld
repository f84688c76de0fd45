/* OpenSBI enters the kernel here. QEMU clears .bss as it loads the ELF file. */
ENTRY(_start)

SECTIONS {
    . = 0x80200000;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) }
    .data : { *(.data .data.* .sdata .sdata.* .got) }
    .bss : {
        *(.bss .bss.* .sbss .sbss.*)
        /* 16 KiB for each hart's scheduler. */
        . = ALIGN(16) + 8 * 16K;
        hart_stacks_end = .;
        . = ALIGN(4K);
        heap_start = .;
    }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
