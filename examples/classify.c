/* Classify images from two threads, with any model that takes one float32 tensor and gives scores.
 *
 *   tvm-ext compile model.onnx -o model.a --standalone
 *   cc -I. examples/classify.c model.a -lm -lpthread -o classify
 *   ./classify first.bin second.bin      # each holds the input's values, as NumPy's tofile writes
 */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define WORKERS 2

struct worker {
  pthread_t thread;
  char **paths; /* it takes every WORKERS-th of these */
  int count;
  int failed;
};

/* A buffer that serves every run, with the port's shape. */
static tvm_ext_tensor tensor_for(const tvm_ext_port *port) {
  tvm_ext_tensor tensor = {malloc(port->largest_bytes), port->largest_bytes, port->rank, {0}};
  for (int axis = 0; axis < port->rank; axis++) tensor.shape[axis] = port->axes[axis].bound;
  return tensor;
}

static int read_into(const tvm_ext_tensor *tensor, const char *path) {
  FILE *file = fopen(path, "rb");
  int is_whole = file && tensor->data && fread(tensor->data, tensor->size_bytes, 1, file) == 1;
  if (file) fclose(file);
  if (!is_whole) fprintf(stderr, "%s: cannot read %zu bytes\n", path, tensor->size_bytes);
  return is_whole;
}

static void print_best(const char *path, const tvm_ext_tensor *output) {
  const float *scores = output->data;
  size_t best = 0;
  for (size_t label = 1; label < output->size_bytes / sizeof(float); label++)
    if (scores[label] > scores[best]) best = label;
  printf("%s: class %zu, score %.4f\n", path, best, scores[best]);
}

/* Each thread has a context of its own. They all share the weights. */
static void *classify(void *argument) {
  struct worker *worker = argument;
  tvm_ext_tensor input = tensor_for(model_model()->inputs);
  tvm_ext_tensor output = tensor_for(model_model()->outputs);
  tvm_ext_options options = {.threads = 2};
  tvm_ext_error error;
  model_context *context;
  tvm_ext_status status = model_create(&options, &context, &error);
  for (int i = 0; !status && i < worker->count; i += WORKERS) {
    if (!read_into(&input, worker->paths[i]))
      worker->failed = 1;
    else if (!(status = model_run(context, &input, &output, &error)))
      print_best(worker->paths[i], &output);
  }
  if (status) {
    fprintf(stderr, "%s\n", error.message);
    worker->failed = 1;
  }
  model_destroy(context);
  free(input.data);
  free(output.data);
  return NULL;
}

int main(int count, char **arguments) {
  const tvm_ext_model *model = model_model();
  if (MODEL_INPUTS != 1 || MODEL_OUTPUTS != 1 || strcmp(model->outputs->dtype, "float32")) {
    fprintf(stderr, "this program is for a model with one input and one float32 output\n");
    return 1;
  }
  struct worker workers[WORKERS];
  int started = 0, failed = 0;
  for (; started < WORKERS && started + 1 < count; started++) {
    workers[started] = (struct worker){.paths = arguments + 1 + started, .count = count - 1 - started};
    if ((failed = pthread_create(&workers[started].thread, NULL, classify, &workers[started]))) break;
  }
  while (started--) {
    pthread_join(workers[started].thread, NULL);
    failed |= workers[started].failed;
  }
  return failed != 0;
}
