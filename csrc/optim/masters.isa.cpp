// Between fp32 values and a parameter with its master.
#include "optim/weights.h"

namespace {

struct Row {
  int64_t numel;
  Format format;
  Master kind;
  char* param;
  char* master;
  char* values;
};
static_assert(sizeof(Row) == 5 * 8);

template <bool kJoin>
void convert(const Weights weights, char* values, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; i += kLanes) {
    if (kJoin) store(values + 4 * i, weights.read(i));
    else weights.write(i, load<Floats>(values + 4 * i));
  }
}

template <bool kJoin>
void convert_rows(const Row* rows, int64_t count, uint32_t noise = 0) {
  Chunks(rows, count).run(rows, [noise](const Row& row, int64_t begin, int64_t end, int64_t) {
    Weights weights{row.format, row.kind, row.param, row.master, noise};
    int64_t whole = end - (end - begin) % kLanes;
    convert<kJoin>(weights, row.values, begin, whole);
    if (whole == end) return;
    Tail<kLanes> param, master, values;
    weights.noise += whole;
    weights.param = param.fill(row.param, item_bytes(row.format), whole, end, kLanes);
    weights.master = master.fill(row.master, weights.master_bytes(), whole, end, kLanes);
    convert<kJoin>(weights, values.fill(row.values, 4, whole, end, kLanes), 0, kLanes);
    if (kJoin) return values.write_back();
    param.write_back();
    master.write_back();
  });
}

}  // namespace

OG_EXPORT void OG_KERNEL(join_master)(const Row* rows, int64_t count, double*) { convert_rows<true>(rows, count); }
OG_EXPORT void OG_KERNEL(split_master)(const Row* rows, int64_t count, double*) { convert_rows<false>(rows, count); }

// values: the counter of each row's first element.
OG_EXPORT void OG_KERNEL(round_stochastically)(const Row* rows, int64_t count, double* values) {
  convert_rows<false>(rows, count, values[0]);
}
