/* Linux: a context's threads.
 *
 * A parallel loop has one share for each thread. A worker claims its own, and the caller claims
 * any that is left when it has done the first. So a worker that sleeps, or has lost its core,
 * holds nobody up. There are no locks, which a fork could leave taken. */

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>

/* Longer than most serial kernels, so that the workers are awake for the next parallel one. */
#define SPIN_NANOSECONDS 500000
enum { FUTEX_SLEEP = 128, FUTEX_WAKE_UP = 129 }; /* private to the process */

/* The signature of a loop that TVM has outlined. */
struct shares {
  void *unused;
  int32_t count;
};
typedef int loop(int share, const struct shares *shares, void *closure);

/* A number that threads wait on. */
struct signal {
  _Alignas(ALIGNMENT) atomic_uint value;
  atomic_uint sleepers;
};

struct worker {
  _Alignas(ALIGNMENT) atomic_uint claimed; /* the last round in which its share was taken */
  pthread_t thread;
  struct pool *pool;
};

struct pool {
  struct signal round, finished; /* `finished` counts the workers' shares of all rounds */
  _Alignas(ALIGNMENT) loop *body; /* NULL tells the workers to end */
  void *closure;
  struct shares shares;
  uintptr_t float_mode;
  atomic_int failed;
  _Alignas(ALIGNMENT) atomic_int taken;
  pid_t process;   /* in which the workers were started */
  int32_t started; /* with the caller, who stands for workers[0] */
  struct worker workers[];
};

#define POOL_BYTES sizeof(struct pool)
#define WORKER_BYTES sizeof(struct worker)

/* Workers round and flush to zero as the caller does, or results would depend on their number. */
#if defined(__x86_64__)
static uintptr_t get_float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3fu; }
static void set_float_mode(uintptr_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
static uintptr_t get_float_mode(void) {
  uintptr_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uintptr_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("yield"); }
#else
#include <fenv.h>
static uintptr_t get_float_mode(void) { return (uintptr_t)fegetround(); }
static void set_float_mode(uintptr_t mode) { fesetround((int)mode); }
static void relax(void) {}
#endif

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static unsigned await_change(struct signal *signal, unsigned old) {
  unsigned value;
  int64_t deadline = 0;
  for (unsigned spins = 1; (value = atomic_load(&signal->value)) == old; spins++) {
    relax();
    if (spins % 256) continue;
    if (!deadline) {
      deadline = nanoseconds() + SPIN_NANOSECONDS;
    } else if (nanoseconds() < deadline) {
      sched_yield(); /* there may be more threads than cores */
    } else {
      atomic_fetch_add(&signal->sleepers, 1);
      syscall(SYS_futex, &signal->value, FUTEX_SLEEP, old, NULL, NULL, 0);
      atomic_fetch_sub(&signal->sleepers, 1);
    }
  }
  return value;
}

static unsigned advance(struct signal *signal) {
  unsigned value = atomic_fetch_add(&signal->value, 1) + 1;
  if (atomic_load(&signal->sleepers))
    syscall(SYS_futex, &signal->value, FUTEX_WAKE_UP, INT_MAX, NULL, NULL, 0);
  return value;
}

static int claim(struct worker *worker, unsigned round) {
  unsigned before = round - 1;
  return atomic_load(&worker->claimed) == before &&
         atomic_compare_exchange_strong(&worker->claimed, &before, round);
}

static void do_share(struct pool *pool, int share) {
  if (pool->body(share, &pool->shares, pool->closure)) atomic_store(&pool->failed, 1);
}

static void *work(void *argument) {
  struct worker *worker = argument;
  struct pool *pool = worker->pool;
  for (unsigned round = 0;;) {
    round = await_change(&pool->round, round);
    if (!claim(worker, round)) continue;
    if (!pool->body) return NULL;
    if (get_float_mode() != pool->float_mode) set_float_mode(pool->float_mode);
    do_share(pool, (int)(worker - pool->workers));
    advance(&pool->finished);
  }
}

/* Kernels call this in place of TVM's launcher. The first field of their closure is the team. */
static int launch(loop *body, void *closure, int unused) {
  (void)unused;
  struct pool *pool = (*(struct team **)closure)->pool;
  if (pool->shares.count == 1) return body(0, &pool->shares, closure);
  pool->body = body;
  pool->closure = closure;
  pool->float_mode = get_float_mode();
  unsigned finished = atomic_load(&pool->finished.value), goal = finished;
  unsigned round = advance(&pool->round);
  do_share(pool, 0);
  for (int share = 1; share < pool->shares.count; share++) {
    if (claim(&pool->workers[share], round))
      do_share(pool, share);
    else
      goal++;
  }
  while (finished != goal) finished = await_change(&pool->finished, finished);
  return atomic_load(&pool->failed) && atomic_exchange(&pool->failed, 0);
}

HIDDEN int (*PRIVATE(launch))(loop *, void *, int) = launch;

static int start_workers(struct pool *pool) {
  atomic_store(&pool->round.value, 0);
  atomic_store(&pool->round.sleepers, 0);
  pool->process = getpid();
  for (int number = 0; number < pool->shares.count; number++) {
    atomic_store(&pool->workers[number].claimed, 0);
    pool->workers[number].pool = pool;
  }
  sigset_t all, callers; /* the program's handlers run on its own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &callers);
  for (pool->started = 1; pool->started < pool->shares.count; pool->started++) {
    struct worker *worker = &pool->workers[pool->started];
    if (pthread_create(&worker->thread, NULL, work, worker)) break;
  }
  pthread_sigmask(SIG_SETMASK, &callers, NULL);
  return pool->started == pool->shares.count;
}

static int start_team(struct team *team) {
  memset(team->pool, 0, POOL_BYTES);
  team->pool->shares.count = team->threads;
  return start_workers(team->pool);
}

static int take_team(struct team *team) {
  struct pool *pool = team->pool;
  if (atomic_exchange(&pool->taken, 1)) return 0;
  /* A fork leaves the workers behind. If new ones cannot start, the caller does their shares. */
  if (team->threads > 1 && pool->process != getpid()) start_workers(pool);
  return 1;
}

static void leave_team(struct team *team) { atomic_store(&team->pool->taken, 0); }

static void stop_team(struct team *team) {
  struct pool *pool = team->pool;
  if (pool->process != getpid()) return;
  pool->body = NULL;
  advance(&pool->round);
  for (int number = 1; number < pool->started; number++)
    pthread_join(pool->workers[number].thread, NULL);
}
