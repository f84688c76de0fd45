// From QEMU's PVH entry, in 32-bit mode, to `main` in long mode.

.section .note.pvh, "a", @note
    .balign 4
    .long 4, 8, 18
    .asciz "Xen"
    .quad _start

.section .text.start, "ax"
.code32
.global _start
_start:
    lea eax, [top_table]
    mov cr3, eax
    mov eax, 1 << 5             // Wide page tables,
    mov cr4, eax
    mov ecx, 0xc0000080         // long mode,
    rdmsr
    or eax, 1 << 8
    wrmsr
    mov eax, 1 << 31 | 1        // and paging.
    mov cr0, eax
    lgdt [gdt_pointer]
    ljmp 8, offset long_mode
.code64
long_mode:
    xor eax, eax
    mov ss, eax
    lea rsp, [rip + stack_top]
    call {main}

// One stub for each vector, 16 bytes apart.
.balign 16
.global stubs
stubs:
.set vector, 0
.rept {vectors}
    mov edi, offset vector
    jmp 2f
    .balign 16
    .set vector, vector + 1
.endr
2:  mov rsi, [rsp]
    push rax                    // Aligns the stack.
    call {on_vector}
    pop rax
    iretq

.data
// The first 4 GiB, mapped one to one. Devices lie in the upper half, which is uncached.
.balign 4096
directories:
.set page, 0
.rept 2048
    .quad page << 21 | (page >> 10) * 0x18 | 0x83
    .set page, page + 1
.endr
middle_table:
    .quad directories + 0x0003, directories + 0x1003, directories + 0x2003, directories + 0x3003
.balign 4096
top_table:
    .quad middle_table + 3
.balign 4096
gdt:
    .quad 0, 0x00af9b000000ffff
gdt_pointer:
    .short 15
    .long gdt
.text
