// What a repeated optimizer step does for each tensor besides updating it. In Python this took longer than the update.
#include <algorithm>

#include "core/core.h"

namespace {

// In the order of kernels/recording.py.
struct Recording {
  int64_t rows, row_width, arrays, counter_count;
  int64_t* grad_cells;  // the table's column of gradients
  const int64_t* grad_bytes;
  const int64_t* starts;  // of the written arrays, sorted
  const int64_t* ends;    // likewise
  float* const* counters;
  float* counts;
};

}  // namespace

// Puts the gradients' addresses into the table. False if one meets a written array, or somebody has set a counter.
OG_EXPORT bool og_replay_admit(const Recording* recording, const int64_t* grads) {
  const Recording& r = *recording;
  for (int64_t i = 0; i < r.counter_count; ++i)
    if (*r.counters[i] != r.counts[i] || r.counts[i] >= 0x1p24f) return false;  // there a float stops counting
  for (int64_t row = 0; row < r.rows; ++row) {
    const int64_t start = grads[row];
    // The arrays lie apart, so of those that end after this start only the first matters.
    const int64_t next = std::upper_bound(r.ends, r.ends + r.arrays, start) - r.ends;
    if (next < r.arrays && r.starts[next] < start + r.grad_bytes[row]) return false;
    r.grad_cells[row * r.row_width] = start;
  }
  return true;
}

OG_EXPORT void og_replay_count(const Recording* recording) {
  for (int64_t i = 0; i < recording->counter_count; ++i) *recording->counters[i] = ++recording->counts[i];
}
