/* What the header promises, held against the network of support.py, built as "net" and "other".
 * Linked with --wrap for malloc, calloc and mmap. It prints the instruction set and the scores. */

#define _GNU_SOURCE 1
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libnet.h"
#include "other.h"

#define CHECK(fact) ((fact) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #fact), exit(1)))
#define REFUSED(call, status, words) CHECK((call) == (status) && strstr(error.message, words))
#define STACK_BYTES (32 * 1024)

static _Thread_local int allocations;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
void *__real_mmap(void *, size_t, int, int, int, off_t);
void *__wrap_malloc(size_t n) { return allocations++, __real_malloc(n); }
void *__wrap_calloc(size_t m, size_t n) { return allocations++, __real_calloc(m, n); }
void *__wrap_mmap(void *at, size_t n, int rights, int flags, int file, off_t offset) {
  return allocations++, __real_mmap(at, n, rights, flags, file, offset);
}

struct results {
  float scores[10];
  int64_t best[3];
};

static float image[3 * 24 * 24];
static const tvm_ext_tensor input = {image, sizeof image, 4, {1, 3, 24, 24}};
static struct results expected;

static tvm_ext_status run(net_context *context, struct results *results) {
  tvm_ext_tensor outputs[NET_OUTPUTS] = {{results->scores, sizeof results->scores, 0, {0}}};
  outputs[NET_OUTPUT_BEST] = (tvm_ext_tensor){results->best, sizeof results->best, 0, {0}};
  tvm_ext_status status = net_run(context, &input, outputs, NULL);
  CHECK(status || (outputs[0].rank == 2 && outputs[0].shape[1] == 10 && outputs[1].shape[1] == 3));
  return status;
}

static int gives_the_same(net_context *context) {
  struct results results;
  return run(context, &results) == TVM_EXT_OK && !memcmp(&results, &expected, sizeof results);
}

static net_context *made(int threads) {
  net_context *context;
  tvm_ext_error error;
  if (net_create(&(tvm_ext_options){.threads = threads}, &context, &error))
    fputs(error.message, stderr), exit(1);
  return context;
}

static void describes_itself(void) {
  const tvm_ext_model *model = net_model();
  CHECK(model->version == 1 && !strcmp(model->name, "net") && model->output_count == 2);
  CHECK(!strcmp(model->outputs[0].name, "sco*/res \"?\?/ \xc3\xa9\n"));
  CHECK(!strcmp(model->outputs[1].dtype, "int64") && model->outputs[1].largest_bytes == 24);
  CHECK(model->inputs[NET_INPUT_IMAGE_0].axes[3].extent == 24);
}

static void refuses_and_writes_nothing(net_context *context) {
  struct results results = {{0}, {0}}, untouched = results;
  const tvm_ext_tensor good[] = {{results.scores, 40, 0, {0}}, {results.best, 24, 0, {0}}};
  tvm_ext_tensor wrong = input, outputs[] = {good[0], good[1]};
  tvm_ext_error error;
  wrong.shape[2] = -1;
  REFUSED(net_run(context, &wrong, outputs, &error), TVM_EXT_BAD_SHAPE, "not [1, 3, -1, 24]");
  wrong.rank = 99;
  REFUSED(net_shapes(context, &wrong, outputs, &error), TVM_EXT_BAD_SHAPE, "rank 99");
  wrong = input, wrong.size_bytes--;
  REFUSED(net_run(context, &wrong, outputs, &error), TVM_EXT_BAD_ARGUMENT, "needs 6912 bytes");
  wrong = input, wrong.data = (char *)image + 1;
  REFUSED(net_run(context, &wrong, outputs, &error), TVM_EXT_BAD_ARGUMENT, "multiple of 4");
  outputs[1].data = NULL;
  REFUSED(net_run(context, &input, outputs, &error), TVM_EXT_BAD_ARGUMENT, "its buffer has 0");
  outputs[1].data = results.scores + 8;
  REFUSED(net_run(context, &input, outputs, &error), TVM_EXT_BAD_ARGUMENT, "overlaps output");
  outputs[1] = good[1], outputs[0].data = image + 5;
  REFUSED(net_run(context, &input, outputs, &error), TVM_EXT_BAD_ARGUMENT, "overlaps input");
  REFUSED(net_run(NULL, &input, outputs, &error), TVM_EXT_BAD_ARGUMENT, "NULL");
  CHECK(!memcmp(&results, &untouched, sizeof results) && !outputs[0].rank && !outputs[1].rank);

  tvm_ext_options options = {.threads = -2};
  REFUSED(net_create(&options, &context, &error), TVM_EXT_BAD_ARGUMENT, "-2 threads");
  options = (tvm_ext_options){.arena = image, .arena_bytes = sizeof image};
  REFUSED(net_create(&options, &context, &error), TVM_EXT_BAD_ARGUMENT, "arena has 6912 bytes");
  options = (tvm_ext_options){.states = &(tvm_ext_state){2, 0}, .state_count = 1};
  REFUSED(net_create(&options, &context, &error), TVM_EXT_BAD_ARGUMENT, "state 0");
  CHECK(!context);
  net_destroy(NULL);
}

static void stays_in_the_callers_arena(void) {
  tvm_ext_options options = {.threads = 3, .arena_bytes = NET_ARENA_BYTES(3)};
  char *memory = malloc(options.arena_bytes + 1); /* which AddressSanitizer fences */
  net_context *context;
  CHECK(net_arena_bytes(&options) == options.arena_bytes);
  options.arena = memset(memory + 1, 0xff, options.arena_bytes);
  allocations = 0;
  CHECK(net_create(&options, &context, NULL) == TVM_EXT_OK && gives_the_same(context));
  CHECK(net_options(context).threads == 3 && !allocations);
  net_destroy(context);
  free(memory);
}

static void *alone(void *unused) {
  net_context *context = made(2);
  for (int again = 0; again < 5; again++) CHECK(gives_the_same(context));
  net_destroy(context);
  return unused;
}

static void *crowding(void *context) {
  for (int again = 0; again < 5; again++) {
    struct results results;
    tvm_ext_status status = run(context, &results);
    CHECK(status == TVM_EXT_BUSY || (!status && !memcmp(&results, &expected, sizeof results)));
  }
  return NULL;
}

static void serves_threads_with_small_stacks(net_context *shared) {
  pthread_t threads[4];
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, STACK_BYTES); /* where the system allows so few */
  pthread_attr_setguardsize(&small, 1024 * 1024);
  for (int i = 0; i < 4; i++)
    CHECK(!pthread_create(&threads[i], &small, i % 2 ? alone : crowding, shared));
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
}

static void rounds_as_the_caller_does(net_context *one) {
  net_context *several = made(4);
  struct results a, b;
  fesetround(FE_UPWARD);
  CHECK(!run(one, &a) && memcmp(&a, &expected, sizeof a));
  for (int again = 0; again < 5; again++) CHECK(!run(several, &b) && !memcmp(&a, &b, sizeof a));
  fesetround(FE_TONEAREST);
  net_destroy(several);
}

static void survives_a_fork(void) {
  net_context *used = made(3), *unused = made(3);
  int status;
  CHECK(gives_the_same(used));
  pid_t child = fork();
  CHECK(gives_the_same(used));
  net_destroy(used);
  net_destroy(unused);
  if (!child) _exit(0);
  CHECK(waitpid(child, &status, 0) == child && !status);
}

static void links_beside_another(void) {
  float x[2] = {3, -1}, y[2];
  tvm_ext_tensor given = {x, sizeof x, 1, {2}}, sorted = {y, sizeof y, 0, {0}};
  other_context *context;
  CHECK(!other_create(NULL, &context, NULL) && !other_run(context, &given, &sorted, NULL));
  CHECK(y[0] == -1 && y[1] == 3);
  other_destroy(context);
}

int main(int count, char **arguments) {
  for (size_t i = 0; i < sizeof image / sizeof *image; i++) image[i] = (float)(i % 17) / 8 - 1;
  net_context *context = made(1);
  CHECK(run(context, &expected) == TVM_EXT_OK);
  const char *flag = count > 1 ? arguments[1] : "";
  if (strcmp(flag, "--once")) {
    describes_itself();
    refuses_and_writes_nothing(context);
    stays_in_the_callers_arena();
    serves_threads_with_small_stacks(context);
    rounds_as_the_caller_does(context);
    if (strcmp(flag, "--no-fork")) survives_a_fork();
    links_beside_another();
  }
  puts(net_options(context).instruction_set);
  for (int i = 0; i < 10; i++) printf("%.9g\n", expected.scores[i]);
  net_destroy(context);
  return 0;
}
