/* Checking a run's tensors, and finding their case. Nothing of the caller's is written here. */

static tvm_ext_status check_shape(const tvm_ext_port *port, const tvm_ext_tensor *input,
                                  tvm_ext_error *error) {
  if (input->rank < 0 || input->rank > TVM_EXT_MOST_AXES)
    return fail(error, TVM_EXT_BAD_SHAPE, "input \"%s\" takes the shape %p, not one of rank %d.",
                port->name, port, (int64_t)input->rank);
  int fits = input->rank == port->rank;
  for (int number = 0; fits && number < port->rank; number++) {
    const tvm_ext_axis *axis = &port->axes[number];
    int64_t extent = input->shape[number];
    fits = axis->extent < 0 ? 0 <= extent && extent <= axis->bound : extent == axis->extent;
  }
  if (fits) return TVM_EXT_OK;
  return fail(error, TVM_EXT_BAD_SHAPE,
              "input \"%s\" takes the shape %p, not %t. Give such a shape, or compile the model "
              "for this one.", port->name, port, input);
}

static tvm_ext_status check_buffer(const char *side, const tvm_ext_port *port,
                                   const tvm_ext_tensor *buffer, const tvm_ext_tensor *shaped,
                                   tvm_ext_error *error) {
  size_t needed = tensor_bytes(port, shaped);
  if (!needed) return TVM_EXT_OK;
  if (!buffer->data || buffer->size_bytes < needed)
    return fail(error, TVM_EXT_BAD_ARGUMENT,
                "%s \"%s\" is %s%t and needs %d bytes, but its buffer has %d.", side, port->name,
                port->dtype, shaped, (int64_t)needed,
                (int64_t)(buffer->data ? buffer->size_bytes : 0));
  if ((uintptr_t)buffer->data % port->element_bytes)
    return fail(error, TVM_EXT_BAD_ARGUMENT, "%s \"%s\" must start at a multiple of %d bytes.",
                side, port->name, (int64_t)port->element_bytes);
  return TVM_EXT_OK;
}

static int overlap(const tvm_ext_tensor *a, const tvm_ext_tensor *b) {
  uintptr_t gap = (uintptr_t)a->data - (uintptr_t)b->data;
  return a->size_bytes && b->size_bytes && (gap < b->size_bytes || -gap < a->size_bytes);
}

/* `outputs` are the caller's. */
static tvm_ext_status check_outputs(struct CONTEXT *context, const tvm_ext_tensor *outputs,
                                    tvm_ext_error *error) {
  const char *const overlapping = "output \"%s\" overlaps %s \"%s\". Give it a buffer of its own.";
  for (int number = 0; number < OUTPUTS; number++) {
    const tvm_ext_port *port = &model.outputs[number];
    tvm_ext_tensor *own = &context->outputs[number];
    own->data = outputs[number].data;
    own->size_bytes = own->data ? tensor_bytes(port, own) : 0;
    if (!own->data && state_of_output(context, number)) continue;
    tvm_ext_status status = check_buffer("output", port, &outputs[number], own, error);
    if (status) return status;
    for (int other = 0; other < number; other++)
      if (overlap(own, &context->outputs[other]))
        return fail(error, TVM_EXT_BAD_ARGUMENT, overlapping, port->name, "output",
                    model.outputs[other].name);
    for (int other = 0; other < INPUTS; other++)
      if (overlap(own, &context->inputs[other]))
        return fail(error, TVM_EXT_BAD_ARGUMENT, overlapping, port->name, "input",
                    model.inputs[other].name);
  }
  return TVM_EXT_OK;
}

/* Take each input into the context, from the caller or from a state. */
static tvm_ext_status check_inputs(struct CONTEXT *context, const tvm_ext_tensor *inputs,
                                   tvm_ext_error *error) {
  for (int number = 0; number < INPUTS; number++) {
    const tvm_ext_port *port = &model.inputs[number];
    const tvm_ext_tensor *input = &inputs[number];
    const struct state *state = state_of_input(context, number);
    if (state && !input->data && !input->rank) {
      if (!state->is_set)
        return fail(error, TVM_EXT_BAD_ARGUMENT,
                    "input \"%s\" is a state without a value. Give it in the first run.",
                    port->name);
      input = &state->kept.tensor;
    }
    tvm_ext_status status = check_shape(port, input, error);
    if (status || (status = check_buffer("input", port, input, input, error))) return status;
    context->inputs[number] = *input;
    context->inputs[number].size_bytes = tensor_bytes(port, input);
  }
  return TVM_EXT_OK;
}

static tvm_ext_status find_case(struct CONTEXT *context, int *found, tvm_ext_error *error) {
  int first = 0, candidates = 0;
  for (*found = 0; *found < CASES; ++*found) {
    tvm_ext_status status = cases[*found].match(context, NULL);
    if (!status) return TVM_EXT_OK;
    if (status != OTHER_BRANCH && !candidates++) first = *found;
  }
  if (candidates == 1 || (candidates && !*LISTED_SHAPES)) return cases[first].match(context, error);
  return fail(error, TVM_EXT_BAD_SHAPE,
              "the inputs have none of the shapes that the library lists. Add theirs with --shape, "
              "or give one of: %s.", LISTED_SHAPES);
}
