# A boot sector that waits like a boot loader's menu: it calls the firmware only when a byte comes on the
# second serial port. It then copies sector 1 of its disk to sector 2, and sends it there behind a '+'.
# It sends '>' when it starts, and '-' if the firmware reports an error.
	.code16
	.set SERIAL, 0x2f8
	.set LINE_STATUS, SERIAL + 5
	.set HAS_INPUT, 0x01
	.set HAS_ROOM, 0x20
	.set DISK_SERVICE, 0x13
	.set EXTENDED_READ, 0x4200
	.set EXTENDED_WRITE, 0x4300
	.set BUFFER, 0x8000

	.globl _start
_start:
	xor %ax, %ax
	mov %ax, %ds
	mov %ax, %ss
	mov $0x7c00, %sp
	cld
	mov %dl, drive
	mov $'>', %bl
	call send

idle:
	sti
	hlt
	mov $LINE_STATUS, %dx
	in %dx, %al
	test $HAS_INPUT, %al
	jz idle
	mov $SERIAL, %dx
	in %dx, %al

	mov $EXTENDED_READ, %ax
	movb $1, sector
	call transfer
	jc failed
	mov $EXTENDED_WRITE, %ax
	movb $2, sector
	call transfer
	jc failed

	mov $'+', %bl
	call send
	mov $BUFFER, %si
1:	mov (%si), %bl
	call send
	inc %si
	cmp $BUFFER + 512, %si
	jb 1b
	jmp idle

failed:
	mov $'-', %bl
	call send
	jmp idle

# Runs the function in AX. The carry flag tells of an error.
transfer:
	mov $packet, %si
	mov drive, %dl
	int $DISK_SERVICE
	ret

# Sends BL.
send:
	mov $LINE_STATUS, %dx
1:	in %dx, %al
	test $HAS_ROOM, %al
	jz 1b
	mov $SERIAL, %dx
	mov %bl, %al
	out %al, %dx
	ret

drive:	.byte 0
	.balign 4
packet:	.word 16, 1, BUFFER, 0	# its own size, the count of sectors, and the buffer's offset and segment
sector:	.quad 0

	.org 510
	.word 0xaa55
