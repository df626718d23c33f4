/* Runs the standalone library "model" once: run_model SHAPE...
 * A shape is an input's extents, each followed by a comma. In the current folder, input i is read
 * from input<i> and output i is written to output<i>. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>

#include "model.h"

/* qemu 7 runs some instructions that it does not report. */
unsigned long __real_getauxval(unsigned long type);
unsigned long __wrap_getauxval(unsigned long type) {
  return __real_getauxval(type) | (type == AT_HWCAP ? UNREPORTED : 0);
}

static FILE *numbered(const char *stem, int number, const char *mode) {
  char name[32];
  snprintf(name, sizeof name, "%s%d", stem, number);
  return fopen(name, mode);
}

static tvm_ext_tensor *buffers(const tvm_ext_port *ports, int count) {
  tvm_ext_tensor *tensors = calloc(count, sizeof *tensors);
  for (int i = 0; i < count; ++i) {
    tensors[i].size_bytes = ports[i].largest_bytes;
    tensors[i].data = malloc(tensors[i].size_bytes);
  }
  return tensors;
}

int main(int argc, char **argv) {
  const tvm_ext_model *model = model_model();
  tvm_ext_tensor *inputs = buffers(model->inputs, model->input_count);
  tvm_ext_tensor *outputs = buffers(model->outputs, model->output_count);
  for (int i = 0; i + 1 < argc; ++i) {
    for (char *text = argv[i + 1]; *text; ++text)
      inputs[i].shape[inputs[i].rank++] = strtol(text, &text, 10);
    if (!fread(inputs[i].data, 1, inputs[i].size_bytes, numbered("input", i, "rb"))) return 1;
  }
  model_context *context;
  tvm_ext_error error;
  if (model_create(NULL, &context, &error) || model_run(context, inputs, outputs, &error)) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  for (int i = 0; i < model->output_count; ++i) {
    size_t elements = 1;
    for (int axis = 0; axis < outputs[i].rank; ++axis) elements *= outputs[i].shape[axis];
    fwrite(outputs[i].data, model->outputs[i].element_bytes, elements, numbered("output", i, "wb"));
  }
  model_destroy(context);
}
