/* Reads the first disk through the BIOS often enough for its ring to wrap, prints "!", and halts. The
 * firmware's driver then still has the device, as when a kernel starts. */

    .code16
    .globl _start
_start:
    xor %ax, %ax
    mov %ax, %es
    mov $300, %si
read_sector:
    movw $0, %es:0x81fe
    mov $0x0201, %ax /* Read one sector, */
    mov $0x8000, %bx /* to this address, */
    mov $1, %cx      /* from the start */
    mov $0x80, %dx   /* of the first disk. */
    int $0x13
    jc halt
    cmpw $0xaa55, %es:0x81fe
    jne halt
    dec %si
    jnz read_sector
    mov $0x3f8, %dx
    mov $'!', %al
    out %al, %dx
halt:
    hlt
    jmp halt

    .org 510
    .word 0xaa55
