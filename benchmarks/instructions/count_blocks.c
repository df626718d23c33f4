// A qemu plugin that counts how often each translated block runs between two calls of getppid.
// Each second call rewrites the file "blocks", with a line "address count code" for each block.
// Distributions do not ship qemu-plugin.h, so the few functions are declared here.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct qemu_plugin_tb;
struct qemu_plugin_insn;
size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb*);
uint64_t qemu_plugin_tb_vaddr(const struct qemu_plugin_tb*);
struct qemu_plugin_insn* qemu_plugin_tb_get_insn(const struct qemu_plugin_tb*, size_t);
void* qemu_plugin_insn_haddr(const struct qemu_plugin_insn*);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void* callback);
void qemu_plugin_register_vcpu_tb_exec_cb(struct qemu_plugin_tb*, void* callback, int, void* data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void* callback);

enum { GETPPID = 173, INSTRUCTION_BYTES = 4 };

int qemu_plugin_version = API_VERSION;

typedef struct Block {
  struct Block* earlier;
  uint64_t address, count;
  size_t size;
  unsigned char code[];
} Block;

static Block* latest;
static int counting;

static void on_execution(unsigned cpu, void* block) { ((Block*)block)->count += counting; }

static void on_translation(uint64_t id, struct qemu_plugin_tb* translated) {
  size_t size = INSTRUCTION_BYTES * qemu_plugin_tb_n_insns(translated);
  Block* block = calloc(1, sizeof(Block) + size);
  block->earlier = latest;
  block->address = qemu_plugin_tb_vaddr(translated);
  block->size = size;
  memcpy(block->code, qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(translated, 0)), size);
  latest = block;
  qemu_plugin_register_vcpu_tb_exec_cb(translated, on_execution, 0, block);
}

static void on_system_call(uint64_t id, unsigned cpu, int64_t number) {
  if (number != GETPPID || (counting = !counting)) return;
  FILE* file = fopen("blocks", "w");
  for (Block* block = latest; block; block = block->earlier) {
    if (!block->count) continue;
    fprintf(file, "%" PRIu64 " %" PRIu64 " ", block->address, block->count);
    for (size_t i = 0; i < block->size; ++i) fprintf(file, "%02x", block->code[i]);
    fputc('\n', file);
    block->count = 0;
  }
  fclose(file);
}

int qemu_plugin_install(uint64_t id, const void* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  return 0;
}
