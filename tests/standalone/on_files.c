/* Runs "model" on the files input0, input1..., writes output0..., and prints its instruction set. */

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static tvm_ext_tensor largest(const tvm_ext_port *port) {
  tvm_ext_tensor tensor = {malloc(port->largest_bytes), port->largest_bytes, port->rank, {0}};
  for (int axis = 0; axis < port->rank; axis++) tensor.shape[axis] = port->axes[axis].bound;
  return tensor;
}

static FILE *opened(const char *side, int number, const char *mode) {
  char name[32];
  snprintf(name, sizeof name, "%s%d", side, number);
  return fopen(name, mode);
}

int main(void) {
  tvm_ext_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS];
  tvm_ext_error error;
  model_context *context;
  if (model_create(NULL, &context, &error)) return fputs(error.message, stderr), 1;
  for (int i = 0; i < MODEL_INPUTS; i++) {
    inputs[i] = largest(&model_model()->inputs[i]);
    if (!fread(inputs[i].data, inputs[i].size_bytes, 1, opened("input", i, "rb"))) return 2;
  }
  for (int i = 0; i < MODEL_OUTPUTS; i++) outputs[i] = largest(&model_model()->outputs[i]);
  if (model_run(context, inputs, outputs, &error)) return fputs(error.message, stderr), 1;
  for (int i = 0; i < MODEL_OUTPUTS; i++)
    fwrite(outputs[i].data, outputs[i].size_bytes, 1, opened("output", i, "wb"));
  puts(model_options(context).instruction_set);
  model_destroy(context);
  return 0;
}
