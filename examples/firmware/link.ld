/* Arm's Corstone-300 (MPS3 AN547). The NPU must reach the weights and the arena, so they lie
 * outside the CPU's tightly coupled memories. For another board, --defsym moves those two. */
MEMORY {
  ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
  DTCM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
  SRAM (rw) : ORIGIN = DEFINED(sram_origin) ? sram_origin : 0x21000000, LENGTH = 2M
  FLASH (r) : ORIGIN = DEFINED(flash_origin) ? flash_origin : 0x60000000, LENGTH = 32M
}

ENTRY(reset)

SECTIONS {
  /* These come first, or the wildcards below would take them. The arena needs no zeroing. */
  .weights : { *(.rodata.tvm_ext.weights) } > FLASH
  .arena (NOLOAD) : { *(.bss.tvm_ext.arena) *(.bss.tvm_ext.cache) } > SRAM

  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > ITCM
  .ARM.exidx : { *(.ARM.exidx*) } > ITCM
  .data : { data_start = .; *(.data*) data_end = .; } > DTCM AT > ITCM
  data_image = LOADADDR(.data);
  .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > DTCM
  end = .; /* of the heap that printf uses; the model needs none */
  stack_top = ORIGIN(DTCM) + LENGTH(DTCM);
}
