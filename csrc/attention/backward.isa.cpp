// Attention's gradients, from weights that are computed again a block at a time.
// A query's gradient sums over keys and a key's over queries. To spread one head over threads without a race, both are
// dealt into the same number of hands; in each round, a task meets one hand of queries with a different hand of keys.
#include "attention/attention.h"

namespace {

constexpr int64_t kQueries = 128;
// A power of two would put a panel's rows into few of the cache's sets.
constexpr int64_t kScoreRow = kQueries + 16;
static_assert(kQueries % kColumns == 0);
static_assert(4 * (5 * kQueries * kWidest + 2 * kQueries + 2 * kKeys * kScoreRow + 2 * rows_size(kWidest) +
                   bands_size(kWidest)) <= og::kScratchBytes);

struct Backward {
  float *dq, *dk, *dv;  // sums, so in fp32 for any operands
  char *grad, *out;
  const float* logsumexp;
  Attention attention;
  Strides of_grad, of_out;
};

void clear_rows(float* rows, int64_t count, int64_t width, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) std::fill_n(rows + i * stride, width, 0.0f);
}

// One block of one head's queries, packed, and what it adds to the gradients with each block of keys.
class QueryBlock {
 public:
  QueryBlock(const Backward& call, float scale, int64_t b, int64_t h, int64_t first, Room room)
      : call_(call), a_(call.attention), scale_(scale), b_(b), h_(h), first_(first),
        count_(std::min(kQueries, a_.queries - first)), width_(a_.width) {
    for (float** panels : {&queries_across_, &grads_across_, &dq_across_}) *panels = room.take(kQueries * width_);
    for (float** panels : {&queries_, &grads_}) *panels = room.take(kQueries * round_up(width_, kColumns));
    for (float** lanes : {&logsumexp_, &expected_}) *lanes = room.take(kQueries);
    for (float** scores : {&weights_, &slopes_}) *scores = room.take(kKeys * kScoreRow);
    for (float** rows : {&key_room_, &value_room_}) *rows = room.take(rows_size(width_));
    band_room_ = room.take(bands_size(width_));
  }

  int64_t key_end() const { return a_.keys_for(first_ + count_); }

  void meet(int64_t key) {
    const int64_t block = std::min(kKeys, key_end() - key), kv = h_ / a_.group();
    Meeting meetings[kQueries / kColumns];
    Sight sights[kQueries / kColumns];
    int64_t panels = 0, seen = 0;
    for (int64_t i = 0; i < count_; i += kColumns, ++panels) {
      meetings[panels] = {b_, h_, first_ + i, std::min(kColumns, count_ - i), key, block};
      sights[panels] = a_.sight(meetings[panels]);
      seen = std::max(seen, sights[panels].end);
    }
    if (!seen) return;
    if (!packed_) pack();
    const Left keys = a_.tokens(a_.k, a_.of_k, b_, kv, key).as_rows(seen, key_room_);
    const Left values = a_.tokens(a_.v, a_.of_v, b_, kv, key).as_rows(seen, value_room_);
    const Left keys_transposed = pack_bands(Lines<>(keys.data, keys.row), width_, seen, band_room_);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t i = panel * kColumns, end = sights[panel].end;
      for (int64_t j = end; j < seen; ++j) {
        std::fill_n(weights_ + j * kScoreRow + i, kColumns, 0.0f);
        std::fill_n(slopes_ + j * kScoreRow + i, kColumns, 0.0f);
      }
      if (!end) continue;
      multiply_panel(end, width_, keys, {queries_across_ + i * width_}, {weights_ + i, kScoreRow, scale_});
      multiply_panel(end, width_, values, {grads_across_ + i * width_}, {slopes_ + i, kScoreRow});
      a_.hide(meetings[panel], sights[panel], weights_ + i, kScoreRow);
      differentiate(i, end);
      const Target dq{dq_across_ + i * width_, kColumns, scale_, 1};
      multiply_panel(width_, end, keys_transposed, {slopes_ + i, kScoreRow}, dq);
    }
    const Strides of_dk = a_.of_result(a_.keys, a_.kv_heads);
    gather(weights_, grads_, sights, seen, {of_dk.at(call_.dv, b_, kv, key), of_dk.token, 1, 1});
    gather(slopes_, queries_, sights, seen, {of_dk.at(call_.dk, b_, kv, key), of_dk.token, scale_, 1});
  }

  void finish(bool first_round) const {
    const Strides of_dq = a_.of_result(a_.queries, a_.heads);
    float* dq = of_dq.at(call_.dq, b_, h_, first_);
    if (packed_) unpack_transposed(dq_across_, count_, width_, dq, of_dq.token, !first_round);
    else if (first_round) clear_rows(dq, count_, width_, of_dq.token);
  }

 private:
  void pack() {
    const Tokens queries = a_.tokens(a_.q, a_.of_q, b_, h_, first_);
    const Tokens grads = a_.tokens(call_.grad, call_.of_grad, b_, h_, first_);
    const Tokens results = a_.tokens(call_.out, call_.of_out, b_, h_, first_);
    queries.as_panels(count_, queries_);
    queries.as_panels_across(count_, queries_across_);
    grads.as_panels(count_, grads_);
    grads.as_panels_across(count_, grads_across_);
    std::fill_n(dq_across_, kQueries * width_, 0.0f);
    std::fill_n(logsumexp_, kQueries, 0.0f);
    std::fill_n(expected_, kQueries, 0.0f);
    for (int64_t i = 0; i < count_; ++i) {
      logsumexp_[i] = *a_.of_logsumexp.at(call_.logsumexp, b_, h_, first_ + i);
      expected_[i] = dot(grads.at(i), results.at(i), width_);
    }
    packed_ = true;
  }

  // Makes a panel's scores into weights, and the weights' gradients into those of the scores.
  void differentiate(int64_t i, int64_t keys) const {
    Floats logsumexp[kVectors], expected[kVectors];
    OG_UNROLL for (int v = 0; v < kVectors; ++v) {
      logsumexp[v] = load<Floats>(logsumexp_ + i + v * kLanes);
      expected[v] = load<Floats>(expected_ + i + v * kLanes);
    }
    float *weights = weights_ + i, *slopes = slopes_ + i;
    for (int64_t j = 0; j < keys; ++j, weights += kScoreRow, slopes += kScoreRow) {
      OG_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats weight = exponential(load<Floats>(weights + v * kLanes) - logsumexp[v]);
        store(weights + v * kLanes, weight);
        store(slopes + v * kLanes, weight * (load<Floats>(slopes + v * kLanes) - expected[v]));
      }
    }
  }

  // Adds scores @ panels to the keys' rows, leaving out the queries at either end that see none of a band's keys.
  void gather(const float* scores, const float* panels, const Sight* sights, int64_t keys, const Target& out) const {
    int64_t begin = 0, end = divide_up(count_, kColumns);
    for (int64_t j = 0; j < keys; j += kRows) {
      while (sights[begin].end <= j) ++begin;
      while (sights[end - 1].end <= j) --end;
      const int64_t i = begin * kColumns, depth = std::min(end * kColumns, count_) - i;
      const Left band = Left::of_rows(scores + j * kScoreRow + i, kScoreRow);
      for (int64_t d = 0; d < width_; d += kColumns) {
        const Panel panel{panels + d * count_ + i * kColumns};
        multiply_band(std::min(kRows, keys - j), width_ - d, depth, band, panel, out.at(j, d));
      }
    }
  }

  const Backward& call_;
  const Attention& a_;
  const float scale_;
  const int64_t b_, h_, first_, count_, width_;
  bool packed_ = false;
  // "Across" has a lane for each query; the others have a lane for each of a head's dimensions.
  float *queries_across_, *grads_across_, *dq_across_, *queries_, *grads_;
  // `expected_` is the mean of a query's weight gradients under its weights.
  float *logsumexp_, *expected_, *weights_, *slopes_, *key_room_, *value_room_, *band_room_;
};

void play(const Backward& call, float scale, int64_t b, int64_t kv, int64_t hand, int64_t hands, int64_t round,
          Room room) {
  [[maybe_unused]] const FlushToZero flush;
  const Attention& a = call.attention;
  const int64_t first_key = (hand + round) % hands * kKeys;
  const Strides of_dk = a.of_result(a.keys, a.kv_heads);
  for (int64_t key = first_key; key < a.keys && !round; key += hands * kKeys) {
    for (float* gradient : {call.dk, call.dv}) {
      clear_rows(of_dk.at(gradient, b, kv, key), std::min(kKeys, a.keys - key), a.width, of_dk.token);
    }
  }
  const int64_t blocks = divide_up(a.queries, kQueries);
  for (int64_t member = 0; member < a.group(); ++member) {
    // Each head of the group starts the deal elsewhere, because later blocks are more work.
    for (int64_t block = (hand + member) % hands; block < blocks; block += hands) {
      QueryBlock queries(call, scale, b, kv * a.group() + member, block * kQueries, room);
      for (int64_t key = first_key; key < queries.key_end(); key += hands * kKeys) queries.meet(key);
      queries.finish(!round);
    }
  }
}

// Each further hand packs the queries once more, so there are only as many as keep the threads busy.
int64_t count_hands(const Attention& a) {
  const int64_t blocks = divide_up(a.keys, kKeys), heads = a.batches * a.kv_heads;
  int64_t best = 1;
  auto time = [&](int64_t hands) { return divide_up(heads * hands, a.threads) * (double(blocks) / hands + 0.3); };
  for (int64_t hands = 2; hands <= std::min(blocks, a.threads); ++hands) {
    if (time(hands) < time(best)) best = hands;
  }
  return best;
}

}  // namespace

OG_EXPORT int32_t OG_KERNEL(attention_backward)(const Backward* call, int64_t, const double* scale) {
  const Attention& a = call->attention;
  const int64_t hands = count_hands(a);
  for (int64_t round = 0; round < hands; ++round) {
    auto task = [&](int64_t i, float* scratch) {
      play(*call, *scale, i / hands / a.kv_heads, i / hands % a.kv_heads, i % hands, hands, round, Room(scratch));
    };
    if (!og::for_each_task_with_scratch(a.batches * a.kv_heads * hands, task)) return false;
  }
  return true;
}
