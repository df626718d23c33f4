/* No operating system: one thread, and one static arena in place of a heap. */

struct pool {
  volatile int is_taken;
};

#define POOL_BYTES sizeof(struct pool)
#define WORKER_BYTES 0
#define ARENA_BYTES (CONTEXT_BYTES + TENSOR_BYTES + THREAD_BYTES)

static int arena_is_taken;

__attribute__((weak)) void *PUBLIC(default_arena)(void) {
  static char arena[ARENA_BYTES] __attribute__((section(ARENA_SECTION), aligned(ALIGNMENT)));
  return arena;
}

static int32_t usable_cores(void) { return 1; }

static int cpu_has(const struct feature *feature) { return feature != NULL; }

static void *allocate(size_t size_bytes) {
  void *arena = arena_is_taken || size_bytes > ARENA_BYTES ? NULL : PUBLIC(default_arena)();
  arena_is_taken |= arena != NULL;
  return arena;
}

static void release(void *memory, size_t size_bytes) {
  (void)memory, (void)size_bytes;
  arena_is_taken = 0;
}

static int start_team(struct team *team) {
  team->pool->is_taken = 0;
  return 1;
}

/* This catches an interrupt or a task that breaks into a run. It is no lock. */
static int take_team(struct team *team) {
  if (team->pool->is_taken) return 0;
  return team->pool->is_taken = 1;
}

static void leave_team(struct team *team) { team->pool->is_taken = 0; }

static void stop_team(struct team *team) { (void)team; }
