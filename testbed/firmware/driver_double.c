/* Stands in for Arm's driver. It sends each call to npu.py, which checks and answers it.
 *
 * A call: the stream's address and size, the count of bases, each base's address and size; then
 * the bytes of the stream, the weights and the scratch. An answer: a status, and the scratch as the
 * NPU leaves it. Numbers have 32 bits. */

#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct ethosu_driver {
  int is_reserved;
};

static struct ethosu_driver driver;
static FILE *calls, *answers;

/* Built for several kinds of NPU, Arm's driver hands out NULL, and chooses one at the call. */
#ifdef ETHOSU_MULTI_VARIANT
#define HANDLE NULL
#else
#define HANDLE &driver
#endif

static void require(int condition, const char *fault) {
  if (!condition) puts(fault), fflush(stdout), _exit(3);
}

static void put(uint32_t number) { fwrite(&number, 4, 1, calls); }

struct ethosu_driver *ethosu_reserve_driver(void) {
  require(!driver.is_reserved, "the driver is reserved twice, which would block");
  driver.is_reserved = 1;
  return HANDLE;
}

void ethosu_release_driver(struct ethosu_driver *given) {
  require(given == HANDLE && driver.is_reserved, "the driver is released, and not reserved");
  driver.is_reserved = 0;
}

int ethosu_invoke_v3(struct ethosu_driver *given, const void *stream, const int stream_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user) {
  (void)user;
  require(given == HANDLE && driver.is_reserved, "the driver is called, and not reserved");
  require(count >= 3, "bases are missing");
  if (!calls) calls = fopen("calls", "wb"), answers = fopen("answers", "rb");
  require(calls && answers, "there is no NPU");
  char *weights = (char *)(uintptr_t)bases[0], *scratch = (char *)(uintptr_t)bases[1];
  put((uintptr_t)stream), put(stream_bytes), put(count);
  for (int i = 0; i < count; i++) {
    require(!(bases[i] >> 32), "an address has over 32 bits");
    put(bases[i]), put(sizes[i]);
  }
  fwrite(stream, 1, stream_bytes, calls);
  fwrite(weights, 1, sizes[0], calls);
  fwrite(scratch, 1, sizes[1], calls);
  fflush(calls);

  /* The NPU may write any of this, and invalidating the cache takes whole lines. */
  for (int i = 1; i < 3; i++) memset((char *)(uintptr_t)bases[i], 0xA5, (sizes[i] + 31) & ~31u);
  int32_t status;
  require(fread(&status, 4, 1, answers) == 1 && fread(scratch, 1, sizes[1], answers) == sizes[1],
          "the call was refused");
  return status;
}
