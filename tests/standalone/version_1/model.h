/* The model "model", compiled by tvm_ext for x86_64-unknown-linux-gnu: generic.
 *
 * Input  "x": int32[up to 3, 2]
 * Output "twice": int32[up to 3, 2]
 * Output "sums": int32[2]
 *
 * The inputs have one of these sets of shapes:
 *   "x" [1, 2]
 *   "x" [3, 2]
 *
 * Make a context once, and run it many times:
 *
 *   model_context *context;
 *   tvm_ext_error error;
 *   if (model_create(NULL, &context, &error) != TVM_EXT_OK) puts(error.message);
 *   if (model_run(context, inputs, outputs, &error) != TVM_EXT_OK) puts(error.message);
 *   model_destroy(context);
 *
 * A context serves one thread at a time. Contexts run side by side, and share the weights.
 * Nothing here prints or aborts, and a run allocates nothing.
 */
#ifndef TVM_EXT_HEADER_OF_model
#define TVM_EXT_HEADER_OF_model

#include <stddef.h>
#include <stdint.h>

/* The types that all models share. */
#ifndef TVM_EXT_INTERFACE
#define TVM_EXT_INTERFACE 1

#define TVM_EXT_MOST_AXES 8

typedef enum tvm_ext_status {
  TVM_EXT_OK = 0,
  TVM_EXT_BAD_ARGUMENT = 1, /* a pointer, a buffer or an option */
  TVM_EXT_BAD_SHAPE = 2,
  TVM_EXT_NO_RESOURCES = 3, /* memory or threads */
  TVM_EXT_UNSUPPORTED_CPU = 4,
  TVM_EXT_BUSY = 5,  /* another thread is using the context */
  TVM_EXT_FAILED = 6 /* a kernel or an accelerator gave up; the outputs mean nothing */
} tvm_ext_status;

/* Written only on failure. Wherever it is asked for, NULL will do. */
typedef struct tvm_ext_error {
  char message[512];
} tvm_ext_error;

/* A buffer of yours: dense, in row-major order, and aligned like its elements. Alignment to 64
 * bytes is fastest. The data of an empty tensor may be NULL. */
typedef struct tvm_ext_tensor {
  void *data;
  size_t size_bytes; /* of the buffer, which may be larger than the tensor */
  int32_t rank;
  int64_t shape[TVM_EXT_MOST_AXES];
} tvm_ext_tensor;

typedef struct tvm_ext_axis {
  int64_t extent;   /* -1 if it varies from run to run */
  int64_t bound;    /* the largest extent */
  const char *name; /* of a free dimension, or NULL */
} tvm_ext_axis;

/* An input or an output. */
typedef struct tvm_ext_port {
  const char *name;  /* the model's own, in UTF-8 */
  const char *dtype; /* as NumPy spells it: "float32", "int64", "bool" */
  size_t element_bytes;
  size_t largest_bytes; /* a buffer of this size serves every run */
  int32_t rank;
  const tvm_ext_axis *axes;
} tvm_ext_port;

typedef struct tvm_ext_model {
  int32_t version; /* TVM_EXT_INTERFACE */
  int32_t input_count;
  int32_t output_count;
  const char *name; /* what the functions' names start with */
  const tvm_ext_port *inputs;
  const tvm_ext_port *outputs;
  const char *const *instruction_sets; /* those it has code for, the best first; then NULL */
} tvm_ext_model;

/* An output that the context keeps, to be an input of the next run. Both are positions.
 *
 * Give that input in the first run, and whenever you want to start over. Otherwise leave its
 * tensor all zeros. Leave the output's data NULL, unless you want a copy. */
typedef struct tvm_ext_state {
  int32_t output;
  int32_t input;
} tvm_ext_state;

/* Zero in a field, or NULL in place of the whole, asks for the default. */
typedef struct tvm_ext_options {
  int32_t threads; /* with the caller's. Default: the cores that this process may use */
  void *arena;     /* all the working memory, at any alignment. Default: the heap */
  size_t arena_bytes;
  const char *instruction_set; /* Default: the best that this CPU has */
  const tvm_ext_state *states; /* read only while the context is made */
  size_t state_count;
} tvm_ext_options;

#elif TVM_EXT_INTERFACE != 1
#error "These models have different versions of the interface. Compile them with one tvm_ext."
#endif

/* Positions in the arrays of inputs and of outputs. */
enum {
  MODEL_INPUT_X,
  MODEL_INPUTS
};
enum {
  MODEL_OUTPUT_TWICE,
  MODEL_OUTPUT_SUMS,
  MODEL_OUTPUTS
};

/* Enough for an arena without states, as a constant. */
#define MODEL_ARENA_BYTES(threads) (1464u + 64u * (size_t)(threads))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct model_context model_context;

/* The inputs and outputs. This works on any CPU. */
const tvm_ext_model *model_model(void);

/* The size of an arena for these options' threads and states. */
size_t model_arena_bytes(const tvm_ext_options *options);

/* An arena of yours holds the context too, and must outlive it. On failure *context is NULL. */
tvm_ext_status model_create(const tvm_ext_options *options,
    model_context **context, tvm_ext_error *error);

/* What the context chose, with the defaults filled in, and without the states. */
tvm_ext_options model_options(const model_context *context);

/* Set the rank and shape of each output, as a run on these inputs would. */
tvm_ext_status model_shapes(model_context *context,
    const tvm_ext_tensor *inputs, tvm_ext_tensor *outputs, tvm_ext_error *error);

/* Give each input in full, and each output's data and size_bytes; its rank and shape are set.
 * An output must not overlap another buffer. Nothing is written unless all the checks pass. */
tvm_ext_status model_run(model_context *context,
    const tvm_ext_tensor *inputs, tvm_ext_tensor *outputs, tvm_ext_error *error);

/* End the context's threads, and free what it allocated. NULL is ignored. */
void model_destroy(model_context *context);

#ifdef __cplusplus
}
#endif

#endif
