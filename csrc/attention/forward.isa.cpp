// softmax(scale * q @ k.T) @ v, a block of keys at a time, with a running maximum and sum for each query.
#include <cmath>

#include "attention/attention.h"

namespace {

// A task's queries and results stay in the second cache, and share the cost of packing the keys.
constexpr int64_t kQueryValues = 1 << 15, kMostQueries = 512;
static_assert(4 * (2 * kQueryValues + 2 * kMostQueries + kKeys * kColumns + rows_size(kWidest) + bands_size(kWidest)) <=
              og::kScratchBytes);

struct Forward {
  char* out;
  float* logsumexp;
  Attention attention;
};

OG_INLINE void scale_panel(float* panel, int64_t depth, const Floats (&factors)[kVectors]) {
  for (float* step = panel; step < panel + depth * kColumns; step += kColumns) {
    OG_UNROLL for (int v = 0; v < kVectors; ++v) store(step + v * kLanes, load<Floats>(step + v * kLanes) * factors[v]);
  }
}

// Makes a panel's scores into weights, and shrinks its totals and results to match a maximum that has grown.
void weigh(float* scores, int64_t keys, float* tops, float* totals, float* results, int64_t width) {
  Floats old[kVectors], top[kVectors], other[kVectors], shift[kVectors], shrink[kVectors], sum[kVectors];
  OG_UNROLL for (int v = 0; v < kVectors; ++v) old[v] = top[v] = other[v] = load<Floats>(tops + v * kLanes);
  for (int64_t j = 0; j < keys; j += 2) {
    OG_UNROLL for (int v = 0; v < kVectors; ++v) {
      top[v] = larger(top[v], load<Floats>(scores + j * kColumns + v * kLanes));
      other[v] = larger(other[v], load<Floats>(scores + std::min(j + 1, keys - 1) * kColumns + v * kLanes));
    }
  }
  OG_UNROLL for (int v = 0; v < kVectors; ++v) {
    top[v] = larger(top[v], other[v]);
    store(tops + v * kLanes, top[v]);
    shift[v] = top[v] == -kInf ? Floats{} : top[v];
    shrink[v] = exponential(old[v] - shift[v]);
    sum[v] = Floats{};
  }
  for (int64_t j = 0; j < keys; ++j) {
    OG_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* at = scores + j * kColumns + v * kLanes;
      Floats weight = exponential(load<Floats>(at) - shift[v]);
      store(at, weight);
      sum[v] += weight;
    }
  }
  OG_UNROLL for (int v = 0; v < kVectors; ++v) {
    store(totals + v * kLanes, multiply_add(load<Floats>(totals + v * kLanes), shrink[v], sum[v]));
  }
  scale_panel(results, width, shrink);
}

void attend(const Forward& call, float scale, int64_t b, int64_t h, int64_t first, int64_t count, Room room) {
  [[maybe_unused]] const FlushToZero flush;
  const Attention& a = call.attention;
  const int64_t width = a.width, padded = round_up(count, kColumns), kv = h / a.group();
  float *queries = room.take(padded * width), *results = room.take(padded * width);
  float *tops = room.take(padded), *totals = room.take(padded), *scores = room.take(kKeys * kColumns);
  float *key_room = room.take(rows_size(width)), *value_room = room.take(bands_size(width));
  a.tokens(a.q, a.of_q, b, h, first).as_panels_across(count, queries);
  std::fill_n(results, padded * width, 0.0f);
  std::fill_n(tops, padded, -kInf);
  std::fill_n(totals, padded, 0.0f);

  const int64_t key_end = a.keys_for(first + count);
  for (int64_t key = 0; key < key_end; key += kKeys) {
    const int64_t block = std::min(kKeys, key_end - key);
    Left keys{}, values{};
    for (int64_t i = 0; i < count; i += kColumns) {
      const Meeting meeting{b, h, first + i, std::min(kColumns, count - i), key, block};
      const Sight sight = a.sight(meeting);
      if (!sight.end) continue;
      if (!keys.data) {
        keys = a.tokens(a.k, a.of_k, b, kv, key).as_rows(block, key_room);
        values = a.tokens(a.v, a.of_v, b, kv, key).as_columns(block, value_room);
      }
      multiply_panel(sight.end, width, keys, {queries + i * width}, {scores, kColumns, scale});
      a.hide(meeting, sight, scores, kColumns);
      weigh(scores, sight.end, tops + i, totals + i, results + i * width, width);
      multiply_panel(width, sight.end, values, {scores}, {results + i * width, kColumns, 1, 1});
    }
  }

  // As in PyTorch, a query that sees no key gets zeros, and a logsumexp of zero.
  for (int64_t i = 0; i < count; ++i) {
    *a.of_logsumexp.at(call.logsumexp, b, h, first + i) = totals[i] == 0 ? 0 : tops[i] + std::log(totals[i]);
  }
  for (int64_t i = 0; i < count; i += kColumns) {
    Floats shares[kVectors];
    OG_UNROLL for (int v = 0; v < kVectors; ++v) {
      Floats total = load<Floats>(totals + i + v * kLanes);
      shares[v] = total == 0 ? Floats{} : 1 / total;
    }
    scale_panel(results + i * width, width, shares);
  }
  const Tokens out = a.tokens(call.out, a.of_result(a.queries, a.heads), b, h, first);
  unpack_transposed(results, count, width, out.first, out.stride, false);
}

}  // namespace

OG_EXPORT int32_t OG_KERNEL(attention_forward)(const Forward* call, int64_t, const double* scale) {
  const Attention& a = call->attention;
  const int64_t heads = a.batches * a.heads;
  const int64_t most = std::min(kMostQueries, kQueryValues / a.width) / kColumns * kColumns;
  const int64_t wanted = std::max(divide_up(a.queries, most), divide_up(8 * a.threads, heads));
  const int64_t size = round_up(divide_up(a.queries, wanted), kColumns), blocks = divide_up(a.queries, size);
  return og::for_each_task_with_scratch(blocks * heads, [&](int64_t task, float* scratch) {
    // The last queries see the most keys, so they start first.
    const int64_t first = (blocks - 1 - task / heads) * size, head = task % heads;
    attend(*call, *scale, head / a.heads, head % a.heads, first, std::min(size, a.queries - first), Room(scratch));
  });
}
