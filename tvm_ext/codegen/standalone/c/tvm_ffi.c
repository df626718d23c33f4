/* The model as a function of tvm_ffi's, the calling convention of TVM since Relax.
 *
 * Called with the inputs, it returns the output, or an array of them. Called with the outputs as
 * well, it writes into those. The types below mirror that ABI and DLPack's. */

struct dl_tensor {
  void *data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct dl_owned {
  struct dl_tensor tensor;
  void *owner;
  void (*deleter)(struct dl_owned *);
};

struct ffi_value {
  int32_t type, zero;
  union {
    void *pointer;
    int64_t whole;
  };
};

struct ffi_text {
  const char *data;
  size_t size;
};

enum { DL_CPU = 1, FFI_BARE_TENSOR = 7, FFI_TENSOR = 70, FFI_OBJECT_BYTES = 24 };

/* Whoever calls the entry has these, and nobody else needs them. */
#define WEAK __attribute__((weak))
WEAK void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
WEAK int TVMFFITensorFromDLPack(struct dl_owned *from, int32_t aligned, int32_t dense, void **made);
WEAK int TVMFFIFunctionGetGlobal(const struct ffi_text *name, void **function);
WEAK int TVMFFIFunctionCall(void *function, struct ffi_value *, int32_t count, struct ffi_value *);
WEAK int TVMFFIObjectDecRef(void *object);

/* Each call borrows a context, so that threads may call side by side. */
#define SPARES 16
static _Atomic(struct CONTEXT *) spares[SPARES];

static tvm_ext_status borrow(struct CONTEXT **context, tvm_ext_error *error) {
  for (int slot = 0; slot < SPARES; slot++)
    if ((*context = atomic_exchange(&spares[slot], NULL))) return TVM_EXT_OK;
  const char *asked = getenv("TVM_NUM_THREADS");
  tvm_ext_options options = {.threads = asked ? atoi(asked) : 0};
  return PUBLIC(create)(&options, context, error);
}

static void give_back(struct CONTEXT *context) {
  for (int slot = 0; context && slot < SPARES; slot++)
    context = atomic_exchange(&spares[slot], context);
  PUBLIC(destroy)(context);
}

__attribute__((destructor)) static void drop_spares(void) {
  for (int slot = 0; slot < SPARES; slot++) PUBLIC(destroy)(atomic_exchange(&spares[slot], NULL));
}

static uint8_t dl_code(const tvm_ext_port *port) {
  char kind = port->dtype[0];
  return kind == 'i' ? 0 : kind == 'u' ? 1 : kind == 'f' ? 2 : 6;
}

static tvm_ext_status read_argument(const struct ffi_value *value, const tvm_ext_port *port,
                                    tvm_ext_tensor *tensor, tvm_ext_error *error) {
  const struct dl_tensor *given = value->pointer;
  if (value->type == FFI_TENSOR) given = (const void *)((const char *)given + FFI_OBJECT_BYTES);
  int fits = (value->type == FFI_TENSOR || value->type == FFI_BARE_TENSOR) &&
             given->device_type == DL_CPU && given->rank == port->rank && given->lanes == 1 &&
             given->code == dl_code(port) && given->bits == 8 * port->element_bytes;
  int64_t elements = 1;
  int is_dense = 1;
  for (int axis = port->rank; fits && axis--; elements *= given->shape[axis])
    is_dense &= !given->strides || given->shape[axis] == 1 || given->strides[axis] == elements;
  if (!fits || (elements && !is_dense))
    return fail(error, TVM_EXT_BAD_ARGUMENT, "\"%s\" takes a contiguous %s%p tensor on the CPU.",
                port->name, port->dtype, port);
  tensor->data = (char *)given->data + given->byte_offset;
  tensor->size_bytes = (size_t)elements * port->element_bytes;
  set_shape(tensor, given->rank, given->shape);
  return TVM_EXT_OK;
}

static void free_owned(struct dl_owned *owned) { free(owned); }

/* A tensor of tvm_ffi's for an output whose shape is known, in one allocation. */
static int make_result(const tvm_ext_port *port, tvm_ext_tensor *output, struct ffi_value *made) {
  struct result {
    struct dl_owned owned;
    int64_t shape[TVM_EXT_MOST_AXES];
  };
  output->size_bytes = tensor_bytes(port, output);
  struct result *result = malloc(sizeof *result + ALIGNMENT + output->size_bytes);
  if (!result) return 0;
  output->data = aligned_up(result + 1);
  memcpy(result->shape, output->shape, sizeof result->shape);
  uint8_t bits = (uint8_t)(8 * port->element_bytes);
  result->owned = (struct dl_owned){
      {output->data, DL_CPU, 0, output->rank, dl_code(port), bits, 1, result->shape, NULL, 0},
      NULL, free_owned};
  made->type = FFI_TENSOR;
  if (TVMFFITensorFromDLPack(&result->owned, 0, 0, &made->pointer)) free(result);
  return made->pointer != NULL;
}

static int make_array(struct ffi_value *members, struct ffi_value *array) {
  static const struct ffi_text name = {"ffi.Array", sizeof "ffi.Array" - 1};
  void *function = NULL;
  if (TVMFFIFunctionGetGlobal(&name, &function) || !function) return 0;
  int failed = TVMFFIFunctionCall(function, members, OUTPUTS, array);
  TVMFFIObjectDecRef(function);
  return !failed;
}

struct ffi_call {
  tvm_ext_tensor inputs[INPUTS + 1], outputs[OUTPUTS + 1];
  struct ffi_value made[OUTPUTS + 1];
};

static tvm_ext_status answer(struct CONTEXT *context, struct ffi_call *call,
                             const struct ffi_value *arguments, int32_t count,
                             struct ffi_value *result, tvm_ext_error *error) {
  const char *const no_room = "there is not enough memory for the outputs.";
  tvm_ext_status status = TVM_EXT_OK;
  if (count != INPUTS && count != INPUTS + OUTPUTS)
    return fail(error, TVM_EXT_BAD_ARGUMENT,
                "got %d arguments. Give the %d inputs, and then the %d outputs or none.",
                (int64_t)count, (int64_t)INPUTS, (int64_t)OUTPUTS);
  for (int number = 0; !status && number < INPUTS; number++)
    status = read_argument(&arguments[number], &model.inputs[number], &call->inputs[number], error);
  if (status || (status = PUBLIC(shapes)(context, call->inputs, call->outputs, error)))
    return status;
  for (int number = 0; number < OUTPUTS; number++) {
    const tvm_ext_port *port = &model.outputs[number];
    tvm_ext_tensor *output = &call->outputs[number], shaped = *output;
    if (count == INPUTS) {
      if (!make_result(port, output, &call->made[number]))
        return fail(error, TVM_EXT_NO_RESOURCES, no_room);
    } else if ((status = read_argument(&arguments[INPUTS + number], port, output, error))) {
      return status;
    } else if (!has_shape(output, shaped.shape)) {
      return fail(error, TVM_EXT_BAD_SHAPE, "output \"%s\" has the shape %t, not %t.", port->name,
                  &shaped, output);
    }
  }
  if ((status = PUBLIC(run)(context, call->inputs, call->outputs, error)) || count != INPUTS)
    return status;
  if (OUTPUTS != 1)
    return make_array(call->made, result) ? TVM_EXT_OK : fail(error, TVM_EXT_NO_RESOURCES, no_room);
  *result = call->made[0];
  call->made[0].pointer = NULL;
  return TVM_EXT_OK;
}

int FFI_ENTRY(void *self, const struct ffi_value *arguments, int32_t count,
              struct ffi_value *result) {
  (void)self;
  tvm_ext_error error = {"there is not enough memory."};
  struct CONTEXT *context = NULL;
  struct ffi_call *call = calloc(1, sizeof *call);
  tvm_ext_status status = call ? borrow(&context, &error) : TVM_EXT_NO_RESOURCES;
  if (!status) status = answer(context, call, arguments, count, result, &error);
  give_back(context);
  for (int number = 0; call && number < OUTPUTS; number++)
    if (call->made[number].pointer) TVMFFIObjectDecRef(call->made[number].pointer);
  free(call);
  if (!status) return 0;
  int is_callers = status == TVM_EXT_BAD_ARGUMENT || status == TVM_EXT_BAD_SHAPE;
  if (TVMFFIErrorSetRaisedFromCStr)
    TVMFFIErrorSetRaisedFromCStr(is_callers ? "ValueError" : "RuntimeError", error.message);
  return -1;
}

#if !IS_NAMED_MAIN
WEAK int __tvm_ffi_main(void *self, const struct ffi_value *arguments, int32_t count,
                        struct ffi_value *result) {
  return FFI_ENTRY(self, arguments, count, result);
}
#endif
