/* Runs the library "model" twice on inputs.bin, and writes the second run's results to outputs.bin.
 * The first may fail; then it prints the error. Prints the stack and instructions of the second. */

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#define SYSTICK ((volatile uint32_t *)0xE000E010) /* control, reload, current */
#define MOST_TICKS 0xFFFFFFu
#define PAINTED_WORDS 16384
#define PAINT 0x5EEDFACEu
#define CALIBRATION_LOOPS 1000000

static uint32_t ticks_since(uint32_t start) { return (start - SYSTICK[2]) & MOST_TICKS; }

/* Under qemu's -icount, time is instructions. */
static uint32_t calibration_ticks(void) {
  uint32_t loops = CALIBRATION_LOOPS, start = SYSTICK[2];
  __asm volatile(".syntax unified\n 1: subs %0, #1\n bne 1b" : "+l"(loops)::"cc");
  return ticks_since(start);
}

/* At an address that is aligned like its elements, and no better. */
static tvm_ext_tensor tensor_for(const tvm_ext_port *port) {
  char *buffer = malloc(port->largest_bytes + port->element_bytes);
  tvm_ext_tensor tensor = {buffer + port->element_bytes, port->largest_bytes, port->rank, {0}};
  for (int axis = 0; axis < port->rank; axis++) tensor.shape[axis] = port->axes[axis].extent;
  return tensor;
}

int main(void) {
  static tvm_ext_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS];
  static tvm_ext_error error;
  const tvm_ext_model *model = model_model();
  FILE *file = fopen("inputs.bin", "rb");
  for (int i = 0; i < MODEL_INPUTS; i++) {
    inputs[i] = tensor_for(&model->inputs[i]);
    fread(inputs[i].data, 1, inputs[i].size_bytes, file);
  }
  for (int i = 0; i < MODEL_OUTPUTS; i++) outputs[i] = tensor_for(&model->outputs[i]);

  model_context *context, *second;
  if (model_create(NULL, &context, &error)) return puts(error.message), 1;
  if (model_run(context, inputs, outputs, &error)) puts(error.message);
  if (model_create(NULL, &second, NULL) != TVM_EXT_NO_RESOURCES) return puts("two in one arena"), 1;
  model_destroy(context);
  if (model_create(NULL, &context, &error)) return puts(error.message), 1;

  SYSTICK[1] = MOST_TICKS, SYSTICK[2] = 0, SYSTICK[0] = 5;
  uint32_t calibration = calibration_ticks();
  volatile uint32_t *top;
  __asm volatile("mov %0, sp" : "=r"(top));
  for (int i = 1; i <= PAINTED_WORDS; i++) top[-i] = PAINT;
  uint32_t start = SYSTICK[2];
  tvm_ext_status status = model_run(context, inputs, outputs, &error);
  uint64_t ticks = ticks_since(start);
  int words = PAINTED_WORDS;
  while (top[-words] == PAINT) words--;
  if (status) return puts(error.message), 1;

  file = fopen("outputs.bin", "wb");
  for (int i = 0; i < MODEL_OUTPUTS; i++) fwrite(outputs[i].data, 1, outputs[i].size_bytes, file);
  printf("%d %lu\n", 4 * words, (unsigned long)(ticks * 2 * CALIBRATION_LOOPS / calibration));
  return fclose(file);
}
