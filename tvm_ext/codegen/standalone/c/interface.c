/* The public functions. The generated source has defined `model`, `cases`, `instruction_sets`
 * and the sizes in capitals. Nothing here needs an operating system. */

#define MOST_THREADS 1024

_Static_assert(sizeof(struct CONTEXT) + POOL_BYTES + 3 * ALIGNMENT <= CONTEXT_BYTES,
               "the header's arena size has no room for the context");
_Static_assert(WORKER_BYTES <= THREAD_BYTES - SCRATCH_BYTES, "nor for a thread");

static const tvm_ext_options defaults;

static size_t bytes_for(const tvm_ext_options *options, int32_t threads) {
  return CONTEXT_BYTES + TENSOR_BYTES + (size_t)threads * THREAD_BYTES + states_bytes(options);
}

static int32_t threads_for(const tvm_ext_options *options) {
  if (!IS_PARALLEL) return 1;
  int32_t threads = options->threads > 0 ? options->threads : usable_cores();
  return threads < MOST_THREADS ? threads : MOST_THREADS;
}

static tvm_ext_status choose_code(const char *wish, const struct instruction_set **code,
                                  tvm_ext_error *error) {
  const char *name = NULL, *lacking = NULL;
  for (int number = 0; model.instruction_sets[number]; number++) {
    if (wish && !same_text(wish, model.instruction_sets[number])) continue;
    *code = &instruction_sets[number];
    if (!wish && (*code)->unless->name && cpu_has((*code)->unless)) continue;
    const struct feature *feature = (*code)->features;
    while (feature->name && cpu_has(feature)) feature++;
    if (!feature->name) return TVM_EXT_OK;
    name = model.instruction_sets[number], lacking = feature->name;
  }
  if (!name)
    return fail(error, TVM_EXT_BAD_ARGUMENT,
                "the library has no code for \"%s\". Name one of its instruction sets, such as "
                "\"%s\", or none.", wish, model.instruction_sets[0]);
  return fail(error, TVM_EXT_UNSUPPORTED_CPU,
              "this CPU lacks %s, which the library's code for %s needs. %s", lacking, name,
              wish ? "Leave the choice of the instruction set to the library."
              : model.instruction_sets[1] ? "Compile the model with a --target for this CPU."
              : "Compile the model with --portable, or with a --target for this CPU.");
}

static tvm_ext_status compute(struct CONTEXT *context, int found, const tvm_ext_tensor *outputs,
                              tvm_ext_error *error) {
  tvm_ext_status status = check_outputs(context, outputs, error);
  if (status) return status;
  place_tensors(context, &cases[found]);
  int failure = context->code->programs[found](context);
  if (failure) {
    for (size_t number = 0; number < context->state_count; number++)
      context->states[number].is_set = 0;
    if (failure < 0)
      return fail(error, TVM_EXT_FAILED,
                  "the NPU's driver failed with status %d. Check that it is initialised, that the "
                  "NPU is the model's, and that it reaches the weights and the arena.",
                  (int64_t)failure);
    return fail(error, TVM_EXT_FAILED, "a step of the model failed. Check the inputs' values.");
  }
  deliver(context, &cases[found], outputs);
  return TVM_EXT_OK;
}

static tvm_ext_status serve(struct CONTEXT *context, const tvm_ext_tensor *inputs,
                            tvm_ext_tensor *outputs, int computes, tvm_ext_error *error) {
  if (!context || (INPUTS && !inputs) || (OUTPUTS && !outputs))
    return fail(error, TVM_EXT_BAD_ARGUMENT, "the context, the inputs or the outputs are NULL.");
  if (!take_team(&context->team))
    return fail(error, TVM_EXT_BUSY, "the context is in use. Give each thread one of its own.");
  int found = 0;
  tvm_ext_status status = check_inputs(context, inputs, error);
  if (!status) status = find_case(context, &found, error);
  if (!status && computes) status = compute(context, found, outputs, error);
  for (int number = 0; !status && number < OUTPUTS; number++)
    set_shape(&outputs[number], context->outputs[number].rank, context->outputs[number].shape);
  leave_team(&context->team);
  return status;
}

const tvm_ext_model *PUBLIC(model)(void) { return &model; }

size_t PUBLIC(arena_bytes)(const tvm_ext_options *options) {
  if (!options) options = &defaults;
  return check_states(options, NULL) ? 0 : bytes_for(options, threads_for(options));
}

tvm_ext_status PUBLIC(create)(const tvm_ext_options *options, struct CONTEXT **created,
                              tvm_ext_error *error) {
  if (!options) options = &defaults;
  if (!created) return fail(error, TVM_EXT_BAD_ARGUMENT, "the place for the context is NULL.");
  *created = NULL;
  if (options->threads < 0 || options->threads > MOST_THREADS)
    return fail(error, TVM_EXT_BAD_ARGUMENT,
                "cannot run on %d threads. Give 1 to %d, or 0 for all the cores.",
                (int64_t)options->threads, (int64_t)MOST_THREADS);
  const struct instruction_set *code = NULL;
  tvm_ext_status status = choose_code(options->instruction_set, &code, error);
  if (status || (status = check_states(options, error))) return status;

  int32_t threads = threads_for(options);
  /* By default, an arena that was sized on a smaller machine serves with fewer threads. */
  while (options->arena && !options->threads && threads > 1 &&
         options->arena_bytes < bytes_for(options, threads))
    threads--;
  size_t needed = bytes_for(options, threads);
  if (options->arena && options->arena_bytes < needed)
    return fail(error, TVM_EXT_BAD_ARGUMENT, "the arena has %d bytes, and needs %d.",
                (int64_t)options->arena_bytes, (int64_t)needed);
  void *arena = options->arena ? options->arena : allocate(needed);
  if (!arena)
    return fail(error, TVM_EXT_NO_RESOURCES,
                "cannot allocate %d bytes. Free some memory, or supply an arena.", (int64_t)needed);

  struct CONTEXT *context = (struct CONTEXT *)aligned_up(arena);
  char *pool = aligned_up(context + 1);
  context->team = (struct team){threads, SCRATCH_BYTES, (struct pool *)pool};
  context->code = code;
  context->tensors = aligned_up(pool + POOL_BYTES + (size_t)threads * WORKER_BYTES);
  context->scratch = context->tensors + TENSOR_BYTES;
  place_states(context, options, context->scratch + (size_t)threads * SCRATCH_BYTES);
  context->arena = arena;
  context->arena_bytes = needed;
  context->owns_arena = !options->arena;
  if (!start_team(&context->team)) {
    PUBLIC(destroy)(context);
    return fail(error, TVM_EXT_NO_RESOURCES, "cannot start %d threads. Ask for fewer.",
                (int64_t)threads);
  }
  *created = context;
  return TVM_EXT_OK;
}

tvm_ext_options PUBLIC(options)(const struct CONTEXT *context) {
  if (!context) return defaults;
  return (tvm_ext_options){context->team.threads, context->arena, context->arena_bytes,
                           model.instruction_sets[context->code - instruction_sets], NULL, 0};
}

tvm_ext_status PUBLIC(shapes)(struct CONTEXT *context, const tvm_ext_tensor *inputs,
                              tvm_ext_tensor *outputs, tvm_ext_error *error) {
  return serve(context, inputs, outputs, 0, error);
}

tvm_ext_status PUBLIC(run)(struct CONTEXT *context, const tvm_ext_tensor *inputs,
                           tvm_ext_tensor *outputs, tvm_ext_error *error) {
  return serve(context, inputs, outputs, 1, error);
}

void PUBLIC(destroy)(struct CONTEXT *context) {
  if (!context) return;
  stop_team(&context->team);
  if (context->owns_arena) release(context->arena, context->arena_bytes);
}
