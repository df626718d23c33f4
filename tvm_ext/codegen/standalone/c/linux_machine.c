/* Linux: the CPU's features, the cores that the process may use, and memory. */

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>

/* The word holds CPUID's leaf, its subleaf in bits 16 to 23, and the register in bits 24 and 25. */
static int cpu_has(const struct feature *feature) {
  unsigned found[4];
  if (feature->registers) {
    __cpuid(1, found[0], found[1], found[2], found[3]);
    if (!(found[2] & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(found[0]), "=d"(found[3]) : "c"(0));
    if ((found[0] & feature->registers) != feature->registers) return 0;
  }
  return __get_cpuid_count(feature->word & 0x8000ffffu, feature->word >> 16 & 0xff, &found[0],
                           &found[1], &found[2], &found[3]) &&
         found[feature->word >> 24 & 3] >> feature->bit & 1;
}
#else
/* The word is AT_HWCAP or AT_HWCAP2. */
static int cpu_has(const struct feature *feature) {
  return getauxval(feature->word) >> feature->bit & 1;
}
#endif

#ifndef FILE_ROOT /* where /proc and /sys are */
#define FILE_ROOT ""
#endif
#define PATH_BYTES 512

static int read_text(const char *path, char *text, size_t room) {
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  size_t length = 0;
  for (ssize_t more; (more = read(file, text + length, room - 1 - length)) > 0;) length += more;
  close(file);
  text[length] = 0;
  return length > 0;
}

/* The word at `position` of a group's file as a number; 0 if it is "max" or missing. */
static long long group_number(const char *folder, const char *name, int position) {
  char path[PATH_BYTES + 32], text[64], *rest = text;
  if (!read_text(strcat(strcpy(path, folder), name), text, sizeof text)) return 0;
  long long number = strtoll(rest, &rest, 10);
  return position ? strtoll(rest, NULL, 10) : number;
}

/* The tightest quota of a control group and of those above it, in cores, rounded up. */
static int32_t within_quota(int32_t cores, const char *mount, const char *group, int is_unified) {
  char folder[PATH_BYTES];
  size_t top = strlen(mount);
  strcpy(folder, mount);
  if (top + strlen(group) < sizeof folder) strcat(folder, group);
  for (;; *strrchr(folder, '/') = 0) {
    long long quota = group_number(folder, is_unified ? "/cpu.max" : "/cpu.cfs_quota_us", 0);
    long long period =
        group_number(folder, is_unified ? "/cpu.max" : "/cpu.cfs_period_us", is_unified);
    if (quota > 0 && period > 0 && (quota - 1) / period < cores)
      cores = (int32_t)((quota - 1) / period + 1);
    if (strlen(folder) <= top) return cores;
  }
}

static int lists_cpu(char *controllers) {
  for (char *rest, *name = strtok_r(controllers, ",", &rest); name; name = strtok_r(0, ",", &rest))
    if (!strcmp(name, "cpu")) return 1;
  return 0;
}

static int32_t usable_cores(void) {
  cpu_set_t allowed;
  int32_t cores = sched_getaffinity(0, sizeof allowed, &allowed)
                      ? (int32_t)sysconf(_SC_NPROCESSORS_ONLN)
                      : CPU_COUNT(&allowed);
  char groups[4096], *rest; /* lines of number:controllers:path */
  if (cores < 1) return 1;
  if (!read_text(FILE_ROOT "/proc/self/cgroup", groups, sizeof groups)) return cores;
  for (char *line = strtok_r(groups, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
    if (!group) continue;
    *group++ = 0;
    if (!*controllers)
      cores = within_quota(cores, FILE_ROOT "/sys/fs/cgroup", group, 1);
    else if (lists_cpu(controllers))
      cores = within_quota(cores, FILE_ROOT "/sys/fs/cgroup/cpu", group, 0);
  }
  return cores;
}

/* Pages that no run touches stay free. */
static void *allocate(size_t size_bytes) {
  void *memory = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? NULL : memory;
}

static void release(void *memory, size_t size_bytes) { munmap(memory, size_bytes); }
