/* Runs an int8 classifier on a ramp of values, and prints its scores. */

#include <stdio.h>

#include "model.h"

#define MOST_BYTES (96 * 96 * 3)

/* npu.c defines it. */
__attribute__((weak)) int start_npu(void) { return 0; }

static tvm_ext_tensor tensor_for(const tvm_ext_port *port, int8_t *buffer) {
  tvm_ext_tensor tensor = {buffer, MOST_BYTES, port->rank, {0}};
  for (int axis = 0; axis < port->rank; axis++) tensor.shape[axis] = port->axes[axis].extent;
  return tensor;
}

int main(void) {
  static int8_t features[MOST_BYTES], scores[MOST_BYTES];
  static tvm_ext_error error;
  const tvm_ext_model *model = model_model();
  tvm_ext_tensor input = tensor_for(model->inputs, features);
  tvm_ext_tensor output = tensor_for(model->outputs, scores);
  for (int i = 0; i < MOST_BYTES; i++) features[i] = (int8_t)(i % 200 - 100);

  model_context *context;
  if (start_npu()) return puts("the NPU did not start"), 1;
  if (model_create(NULL, &context, &error) || model_run(context, &input, &output, &error))
    return puts(error.message), 1;
  for (size_t i = 0; i < model->outputs->largest_bytes; i++) printf("%d\n", scores[i]);
  model_destroy(context);
  return 0;
}
