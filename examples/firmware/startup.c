/* From reset to main, with output through the debugger or qemu. A vendor's SDK has its own. */

#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define CPACR (*(volatile uint32_t *)0xE000ED88)

extern char stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];
void initialise_monitor_handles(void);
int main(void);

static void fault(void) {
  puts("fault");
  _exit(2);
}

void npu_interrupt(void) __attribute__((weak, alias("fault")));

void reset(void) {
  CPACR |= 0xFu << 20; /* the kernels use the FPU and Helium, if the CPU has them */
  __asm volatile("dsb\n isb");
  memcpy(data_start, data_image, (size_t)(data_end - data_start));
  memset(bss_start, 0, (size_t)(bss_end - bss_start));
  initialise_monitor_handles();
  int status = main();
  fflush(NULL);
  _exit(status);
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    stack_top, reset, fault, fault, fault, fault, fault, [16 + 56] = npu_interrupt};
