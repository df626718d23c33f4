/* Outputs that the context keeps, and caches that grow in place.
 *
 * A state has two buffers. A cache is extended in the one that holds it; any other output is
 * written to the spare one, and the two change places. */

static struct state *state_of_input(struct CONTEXT *context, int input) {
  for (size_t number = 0; number < context->state_count; number++)
    if (context->states[number].input == input) return &context->states[number];
  return NULL;
}

static struct state *state_of_output(struct CONTEXT *context, int output) {
  for (size_t number = 0; number < context->state_count; number++)
    if (context->states[number].output == output) return &context->states[number];
  return NULL;
}

static tvm_ext_status check_states(const tvm_ext_options *options, tvm_ext_error *error) {
  for (size_t number = 0; number < options->state_count; number++) {
    const tvm_ext_state *state = options->states ? &options->states[number] : NULL;
    if (!state || state->output < 0 || state->output >= OUTPUTS || state->input < 0 ||
        state->input >= INPUTS)
      return fail(error, TVM_EXT_BAD_ARGUMENT, "state %d names no output or no input.",
                  (int64_t)number);
    const tvm_ext_port *output = &model.outputs[state->output], *input = &model.inputs[state->input];
    if (!same_text(output->dtype, input->dtype) || output->rank != input->rank)
      return fail(error, TVM_EXT_BAD_ARGUMENT,
                  "output \"%s\" is %s%p, so it cannot be input \"%s\", which is %s%p.", output->name,
                  output->dtype, output, input->name, input->dtype, input);
    for (const tvm_ext_state *other = options->states; other < state; other++)
      if (other->output == state->output || other->input == state->input)
        return fail(error, TVM_EXT_BAD_ARGUMENT, "\"%s\" is in two states. Keep one.",
                    other->output == state->output ? output->name : input->name);
  }
  return TVM_EXT_OK;
}

static size_t buffer_bytes(const tvm_ext_state *state) {
  size_t a = model.outputs[state->output].largest_bytes, b = model.inputs[state->input].largest_bytes;
  return (a > b ? a : b) / ALIGNMENT * ALIGNMENT + ALIGNMENT;
}

static size_t states_bytes(const tvm_ext_options *options) {
  size_t size_bytes = options->state_count ? ALIGNMENT : 0;
  for (size_t number = 0; number < options->state_count; number++)
    size_bytes += sizeof(struct state) + 2 * buffer_bytes(&options->states[number]);
  return size_bytes;
}

static void place_states(struct CONTEXT *context, const tvm_ext_options *options, char *memory) {
  context->states = (struct state *)memory;
  context->state_count = options->state_count;
  memory = aligned_up(context->states + context->state_count);
  for (size_t number = 0; number < options->state_count; number++) {
    const tvm_ext_state *state = &options->states[number];
    size_t room = buffer_bytes(state);
    context->states[number] = (struct state){
        state->output, state->input, 0, {{memory, room, 0, {0}}, NULL}, memory + room};
    memory += 2 * room;
  }
}

static size_t run_offset(const struct value *value, int axes, size_t run, size_t row_bytes) {
  const int64_t *shape = value->tensor.shape, *room = value->capacity ? value->capacity : shape;
  size_t offset = 0, stride = row_bytes * (size_t)room[axes];
  for (int axis = axes; axis--; run /= (size_t)shape[axis]) {
    offset += run % (size_t)shape[axis] * stride;
    stride *= (size_t)room[axis];
  }
  return offset;
}

/* Put a value at `data` with these strides. If it is there already, one of its two forms is dense. */
static void move_value(struct value *value, void *data, const int64_t *capacity,
                       const tvm_ext_port *port) {
  struct value from = *value;
  const int64_t *shape = from.tensor.shape;
  value->tensor.data = data;
  value->capacity = capacity;
  size_t size_bytes = tensor_bytes(port, &from.tensor), row_bytes = port->element_bytes;
  if (!size_bytes || (from.tensor.data == data && from.capacity == capacity)) return;
  int axes = port->rank - 1; /* those before the longest unbroken run */
  for (; axes > 0 && (!capacity || capacity[axes] == shape[axes]) &&
         (!from.capacity || from.capacity[axes] == shape[axes]); axes--)
    row_bytes *= (size_t)shape[axes];
  if (axes <= 0) {
    memmove(data, from.tensor.data, size_bytes);
    return;
  }
  size_t run_bytes = row_bytes * (size_t)shape[axes], runs = size_bytes / run_bytes;
  for (size_t step = 0; step < runs; step++) {
    size_t run = capacity ? runs - 1 - step : step; /* spreading out starts from the end */
    memmove((char *)data + run_offset(value, axes, run, row_bytes),
            (char *)from.tensor.data + run_offset(&from, axes, run, row_bytes), run_bytes);
  }
}

static const struct special_output *special(const struct model_case *chosen, int output, int input) {
  for (const struct special_output *found = chosen->specials; found->output >= 0; found++)
    if (found->output == output || (input >= 0 && found->input == input)) return found;
  return NULL;
}

/* Point the context's inputs and outputs at where the program reads and writes them. */
static void place_tensors(struct CONTEXT *context, const struct model_case *chosen) {
  for (size_t number = 0; number < context->state_count; number++) {
    struct state *state = &context->states[number];
    const struct special_output *cache = special(chosen, -1, state->input);
    void *home = state->kept.tensor.data;
    context->outputs[state->output].data = state->spare;
    if (context->inputs[state->input].data != home) continue;
    if (!cache || cache->capacity != state->kept.capacity)
      move_value(&state->kept, home, NULL, &model.inputs[state->input]);
  }
  for (const struct special_output *cache = chosen->specials; cache->output >= 0; cache++) {
    if (cache->input < 0) continue;
    struct state *state = state_of_input(context, cache->input);
    struct value past = {context->inputs[cache->input], NULL};
    if (state && past.tensor.data == state->kept.tensor.data) past.capacity = state->kept.capacity;
    int is_kept = state && state->output == cache->output;
    void *home = is_kept ? state->kept.tensor.data : context->tensors + cache->offset;
    move_value(&past, home, cache->capacity, &model.inputs[cache->input]);
    context->inputs[cache->input].data = context->outputs[cache->output].data = home;
  }
}

static void keep(struct state *state, struct value value) {
  void *home = state->kept.tensor.data;
  if (value.tensor.data != home) {
    move_value(&value, state->spare, NULL, &model.outputs[state->output]);
    state->spare = home;
  }
  value.tensor.size_bytes = state->kept.tensor.size_bytes;
  state->kept = value;
  state->is_set = 1;
}

/* After the program: copy what the caller asked for to its `outputs`, and keep the states. */
static void deliver(struct CONTEXT *context, const struct model_case *chosen,
                    const tvm_ext_tensor *outputs) {
  if (!context->state_count && chosen->specials->output < 0) return;
  for (int number = 0; number < OUTPUTS; number++) {
    const struct special_output *found = special(chosen, number, -1);
    struct value result = {context->outputs[number], found ? found->capacity : NULL}, copy = result;
    if (outputs[number].data) move_value(&copy, outputs[number].data, NULL, &model.outputs[number]);
    struct state *state = state_of_output(context, number);
    if (!state) continue;
    if (!found || found->input >= 0)
      keep(state, result);
    else if (context->inputs[state->input].data != state->kept.tensor.data)
      keep(state, (struct value){context->inputs[state->input], NULL});
  }
}
