/* QEMU loads the ELF file, and clears .bss as it does. */
ENTRY(_start)

SECTIONS {
    . = LOAD_ADDRESS;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .note : { KEEP(*(.note.pvh)) }
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) }
    .data : { *(.data .data.* .sdata .sdata.* .got) }
    .bss : {
        *(.bss .bss.* .sbss .sbss.*)
        . = ALIGN(16) + 256K;
        stack_top = .;
    }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .ARM.exidx .ARM.exidx.*) }
}
