/* What Arm's driver needs from the firmware, on a Corstone-300. It has never run: qemu has no
 * NPU. The cache hooks are those of the driver's version 2.0; early ones took one range a call. */

#include <ethosu_driver.h>

#define NPU_REGISTERS ((void *)0x48102000)
#define NPU_INTERRUPT 56
#define ENABLE_INTERRUPTS ((volatile uint32_t *)0xE000E100)
#define INVALIDATE_LINE ((volatile uint32_t *)0xE000EF5C)
#define CLEAN_LINE ((volatile uint32_t *)0xE000EF68)
#define LINE_BYTES 32

static struct ethosu_driver driver;

void npu_interrupt(void) { ethosu_irq_handler(&driver); }

int start_npu(void) {
  ENABLE_INTERRUPTS[NPU_INTERRUPT / 32] = 1u << NPU_INTERRUPT % 32;
  return ethosu_init(&driver, NPU_REGISTERS, NULL, 0, 1, 1);
}

/* Base 1 is the scratch memory. It holds all that both the CPU and the NPU touch. */
static void maintain(volatile uint32_t *operation, const uint64_t *bases, const size_t *sizes) {
  __asm volatile("dsb" ::: "memory");
  for (size_t at = 0; at < sizes[1]; at += LINE_BYTES) *operation = (uint32_t)bases[1] + at;
  __asm volatile("dsb\n isb" ::: "memory");
}

void ethosu_flush_dcache(const uint64_t *bases, const size_t *sizes, int count) {
  if (count > 1) maintain(CLEAN_LINE, bases, sizes);
}

void ethosu_invalidate_dcache(const uint64_t *bases, const size_t *sizes, int count) {
  if (count > 1) maintain(INVALIDATE_LINE, bases, sizes);
}
