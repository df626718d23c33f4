/* sort, argsort and topk. Equal elements keep their order, and NaN is the largest. */

enum { KIND_INT, KIND_UINT, KIND_FLOAT }; /* DLPack's codes */

struct ranked {
  uint64_t key;
  int64_t index;
};

static uint64_t bits_at(const void *data, int64_t index, int bits) {
  if (bits == 8) return ((const uint8_t *)data)[index];
  if (bits == 16) return ((const uint16_t *)data)[index];
  return bits == 32 ? ((const uint32_t *)data)[index] : ((const uint64_t *)data)[index];
}

/* An unsigned number that orders as the element does. */
static uint64_t key_of(uint64_t raw, int kind, int bits) {
  uint64_t sign = (uint64_t)1 << (bits - 1), magnitude = raw & (sign - 1);
  if (kind != KIND_FLOAT) return kind == KIND_INT ? raw ^ sign : raw;
  uint64_t infinity = bits == 16 ? 0x7c00 : bits == 32 ? 0x7f800000 : 0x7ff0000000000000;
  if (magnitude > infinity) return UINT64_MAX;
  return raw & sign ? sign - magnitude : sign + magnitude;
}

static int comes_after(struct ranked a, struct ranked b) {
  return a.key != b.key ? a.key > b.key : a.index > b.index;
}

/* Put `entry` at or below `at`, in a heap with the last element on top. */
static void sink(struct ranked *heap, int64_t size, int64_t at, struct ranked entry) {
  for (int64_t child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && comes_after(heap[child + 1], heap[child]);
    if (!comes_after(heap[child], entry)) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

static void put_index(void *indices, int64_t at, int64_t index, int kind, int bits) {
  if (kind == KIND_FLOAT && bits == 32) ((float *)indices)[at] = (float)index;
  else if (kind == KIND_FLOAT) ((double *)indices)[at] = (double)index;
  else if (bits == 32) ((int32_t *)indices)[at] = (int32_t)index;
  else ((int64_t *)indices)[at] = index;
}

/* One row, whose elements lie `stride` apart. Of its first `valid` elements, the first `kept` in
 * order are written; the other places, up to `written`, keep their elements. `values` or `indices`
 * may be NULL. */
HIDDEN int PRIVATE(sort_row)(const void *data, void *values, void *indices, struct ranked *heap,
                             int64_t valid, int64_t written, int64_t stride, int is_ascending,
                             int kind, int bits, int index_kind, int index_bits) {
  int64_t kept = valid < written ? valid : written;
  for (int64_t index = 0; kept > 0 && index < valid; index++) {
    uint64_t key = key_of(bits_at(data, index * stride, bits), kind, bits);
    struct ranked entry = {is_ascending ? key : ~key, index};
    if (index < kept) heap[index] = entry;
    else if (comes_after(heap[0], entry)) sink(heap, kept, 0, entry);
    if (index == kept - 1)
      for (int64_t at = kept / 2; at--;) sink(heap, kept, at, heap[at]);
  }
  for (int64_t size = kept; size-- > 1;) {
    struct ranked last = heap[0];
    sink(heap, size, 0, heap[size]);
    heap[size] = last;
  }
  for (int64_t place = 0; place < written; place++) {
    int64_t index = place < kept ? heap[place].index : place, step = stride * (bits / 8);
    if (values) memcpy((char *)values + place * step, (const char *)data + index * step, bits / 8);
    if (indices) put_index(indices, place * stride, index, index_kind, index_bits);
  }
  return 0;
}
