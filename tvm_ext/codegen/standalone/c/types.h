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
