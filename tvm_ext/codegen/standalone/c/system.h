/* All that a library asks of the operating system. One file for each system defines it. */

/* The threads of one context. Kernels read the first two fields. */
struct team {
  int32_t threads;
  int32_t scratch_stride; /* from one thread's scratch to the next one's */
  struct pool *pool;      /* the system's own; POOL_BYTES and WORKER_BYTES say how large */
};

/* An extension of the instruction set, and where the CPU reports it. */
struct feature {
  const char *name;
  uint32_t word, bit;
  uint32_t registers; /* on x86, the bits of XCR0 that the system must have turned on */
};

static int32_t usable_cores(void);
static int cpu_has(const struct feature *feature);

/* NULL if there is no room, or no heap. */
static void *allocate(size_t size_bytes);
static void release(void *memory, size_t size_bytes);

/* These return 0 if they fail: for want of threads, or because the team is taken. */
static int start_team(struct team *team);
static int take_team(struct team *team);
static void leave_team(struct team *team);
static void stop_team(struct team *team);
