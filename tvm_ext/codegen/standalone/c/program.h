/* What the generated source and the runtime know of each other. */

#include <string.h>

#define HIDDEN __attribute__((visibility("hidden")))
#define ALIGNMENT 64

/* A tensor that may lie in a larger one. */
struct value {
  tvm_ext_tensor tensor;
  const int64_t *capacity; /* the shape that gives the strides; NULL if it is dense */
};

struct state {
  int32_t output, input;
  int is_set;
  struct value kept;
  void *spare; /* for the next value, unless that extends this one in place */
};

/* The start of the arena. */
struct CONTEXT {
  struct team team;
  const struct instruction_set *code;
  char *tensors; /* the planned part of the arena */
  char *scratch;
  void *arena;
  size_t arena_bytes;
  int owns_arena;
  struct state *states;
  size_t state_count;
  /* Of the run in progress. The outputs' shapes stay here until all checks have passed. */
  tvm_ext_tensor inputs[INPUTS + 1], outputs[OUTPUTS + 1];
  int64_t sizes[SIZES + 1]; /* the free dimensions */
};

/* A case is the model for some of its inputs. The first that matches them runs.
 *
 * A matcher may count on each input to fit its port. It sets the context's sizes and the shapes of
 * its outputs, or returns TVM_EXT_BAD_SHAPE, or OTHER_BRANCH. A program returns 0 on success,
 * 1 if a kernel fails, or the negative status of an NPU's driver. */
#define OTHER_BRANCH TVM_EXT_FAILED
typedef tvm_ext_status matcher(struct CONTEXT *context, tvm_ext_error *error);
typedef int program(struct CONTEXT *context);

/* An output that is not simply written to its buffer. */
struct special_output {
  int32_t output; /* -1 ends the list */
  /* A cache extends this input where it lies, in a larger tensor. Otherwise this is -1, and the
   * output is always empty: the way of exported decoders to say "as it was". */
  int32_t input;
  size_t offset; /* in the arena, for a cache that is no state */
  const int64_t *capacity;
};

struct model_case {
  matcher *match;
  const struct special_output *specials;
};

struct instruction_set {
  const struct feature *features; /* the last has no name */
  const struct feature *unless;   /* a CPU with this one gets the code only if it is asked for */
  program *programs[CASES];
};

static inline int has_shape(const tvm_ext_tensor *tensor, const int64_t *shape) {
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->shape[axis] != shape[axis]) return 0;
  return 1;
}

static inline void set_shape(tvm_ext_tensor *tensor, int32_t rank, const int64_t *shape) {
  tensor->rank = rank;
  for (int axis = 0; axis < rank; axis++) tensor->shape[axis] = shape[axis];
}

static inline size_t tensor_bytes(const tvm_ext_port *port, const tvm_ext_tensor *shaped) {
  size_t size_bytes = port->element_bytes;
  for (int axis = 0; axis < shaped->rank; axis++) size_bytes *= (size_t)shaped->shape[axis];
  return size_bytes;
}

static inline int same_text(const char *a, const char *b) {
  while (*a && *a == *b) a++, b++;
  return *a == *b;
}

static inline char *aligned_up(void *address) {
  return (char *)address + -(uintptr_t)address % ALIGNMENT;
}

static inline void copy(void *to, const void *from, int64_t size_bytes) {
  if (size_bytes > 0) memcpy(to, from, (size_t)size_bytes);
}

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t floored(int64_t a, int64_t b) {
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}
