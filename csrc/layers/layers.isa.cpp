// The passes between a transformer's matrix products. kernels/layers.py has the same in PyTorch operators.
#include "core/arithmetic.h"
#include "core/core.h"

namespace {

constexpr int64_t kTaskValues = 1 << 14;

// Calls work(row) for every row, in tasks of about kTaskValues values.
template <class Work>
int32_t each_row(int64_t rows, int64_t width, const Work& work) {
  const int64_t per_task = divide_up(kTaskValues, width);
  og::for_each_task(divide_up(rows, per_task), [&](int64_t task) {
    for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) work(row);
  });
  return true;
}

// Calls work(first, count) for pieces of an array.
template <class Work>
int32_t each_piece(int64_t numel, const Work& work) {
  return each_row(divide_up(numel, kTaskValues), kTaskValues, [&](int64_t piece) {
    work(piece * kTaskValues, std::min(kTaskValues, numel - piece * kTaskValues));
  });
}

// Zero where it would be below 1e-30.
OG_INLINE Floats sigmoid(Floats x) { return x < kLeastExponent ? Floats{} : 1 / (1 + exponential(-x)); }

// Makes a row into exp(row - shift), and returns its sum. With kBounded, no value is above `shift`.
template <bool kBounded>
float exponentiate(float* row, int64_t width, float shift) {
  // Summing in two levels keeps the rounding small in a row as long as a vocabulary.
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (float* run = row; run < row + width; run += kRun) {
    Floats sum = {};
    each_vector(std::min<int64_t>(kRun, row + width - run), [&](int64_t i, auto lanes) {
      Floats x = lanes.read(run + i, -kInf) - shift;
      x = kBounded ? exponential(x) : exponential_or_infinity(x);
      lanes.write(run + i, x);
      sum += x;
    });
    total += sum_of(sum);
  }
  return total;
}

// NaN if any value is.
float largest_in(const float* row, int64_t width, float start) {
  Floats tops[2] = {spread(start), spread(start)};
  Ints unordered = {};
  each_vector(width, [&](int64_t i, auto lanes) {
    Floats x = lanes.read(row + i, -kInf);
    unordered |= x != x;
    tops[0] = larger(std::exchange(tops[1], tops[0]), x);  // two chains, taken in turn
  });
  if (sum_of((Floats)unordered) != 0) return std::numeric_limits<float>::quiet_NaN();
  return largest_of(larger(tops[0], tops[1]));
}

// In these calls, each `char*` has values in the call's `format`.
struct Norm {
  char* y;
  float* rstd;
  char* x;
  const float* weight;
  int64_t format, rows, width;
};

struct NormBackward {
  char* grad_x;
  float* partial_sums;
  char *grad, *x;
  const float *weight, *rstd;
  int64_t format, rows, width, parts;
};

struct Gated {
  char *product, *gate, *up;
  int64_t format, numel;
};

struct GatedBackward {
  char *grad_gate, *grad_up, *grad, *gate, *up;
  int64_t format, numel;
};

// Three dimensions, the slowest in memory first, and then rows of `width` values.
struct Rotation {
  char *out, *x;
  const float *cos, *sin;
  int64_t format, inverse, width, sizes[3], out_strides[3], x_strides[3], cos_strides[3], sin_strides[3];
};

template <class Call>
OG_INLINE Values values_at(const Call* call, char* data, int64_t offset) {
  return Values{data, Format(call->format)} + offset;
}

struct Softmax {
  float *logits, *top, *total, *shrink;
  int64_t rows, width, stride;
};

struct Shifted {
  float* logits;
  const float* shift;
  int64_t rows, width, stride;
};

}  // namespace

OG_EXPORT int32_t OG_KERNEL(rms_norm)(const Norm* call, int64_t, const double* eps) {
  return each_row(call->rows, call->width, [&](int64_t row) {
    const int64_t width = call->width;
    const Values x = values_at(call, call->x, row * width), y = values_at(call, call->y, row * width);
    const float* weight = call->weight;
    const float rstd = call->rstd[row] = 1 / __builtin_sqrtf(dot(x, x, width) / width + float(*eps));
    each_vector(width, [&](int64_t i, auto lanes) {
      lanes.write(y + i, lanes.read(x + i) * rstd * lanes.read(weight + i));
    });
  });
}

// Each part of the rows leaves its own sum for the weight's gradient, if there is room for those.
OG_EXPORT int32_t OG_KERNEL(rms_norm_backward)(const NormBackward* call, int64_t, const double*) {
  og::for_each_task(call->parts, [&](int64_t part) {
    const int64_t width = call->width;
    const float* weight = call->weight;
    float* sums = call->partial_sums ? call->partial_sums + part * width : nullptr;
    if (sums) std::memset(sums, 0, 4 * width);
    for (int64_t row = call->rows * part / call->parts; row < call->rows * (part + 1) / call->parts; ++row) {
      const Values grad = values_at(call, call->grad, row * width), x = values_at(call, call->x, row * width);
      const Values grad_x = values_at(call, call->grad_x, row * width);
      const float rstd = call->rstd[row];
      Floats along = {};
      each_vector(width, [&](int64_t i, auto lanes) {
        Floats term = lanes.read(grad + i) * (lanes.read(x + i) * rstd);
        along += term * lanes.read(weight + i);
        if (sums) lanes.write(sums + i, lanes.read(sums + i) + term);
      });
      const Floats pull = spread(-sum_of(along) / width);
      each_vector(width, [&](int64_t i, auto lanes) {
        Floats scaled = lanes.read(grad + i) * lanes.read(weight + i);
        lanes.write(grad_x + i, multiply_add(lanes.read(x + i) * rstd, pull, scaled) * rstd);
      });
    }
  });
  return true;
}

OG_EXPORT int32_t OG_KERNEL(swiglu)(const Gated* call, int64_t, const double*) {
  return each_piece(call->numel, [&](int64_t first, int64_t count) {
    const Values gates = values_at(call, call->gate, first), ups = values_at(call, call->up, first);
    const Values products = values_at(call, call->product, first);
    each_vector(count, [&](int64_t i, auto lanes) {
      Floats gate = lanes.read(gates + i);
      lanes.write(products + i, gate * sigmoid(gate) * lanes.read(ups + i));
    });
  });
}

OG_EXPORT int32_t OG_KERNEL(swiglu_backward)(const GatedBackward* call, int64_t, const double*) {
  return each_piece(call->numel, [&](int64_t first, int64_t count) {
    const Values gates = values_at(call, call->gate, first), ups = values_at(call, call->up, first);
    const Values grad_gates = values_at(call, call->grad_gate, first), grad_ups = values_at(call, call->grad_up, first);
    const Values grads = values_at(call, call->grad, first);
    each_vector(count, [&](int64_t i, auto lanes) {
      Floats grad = lanes.read(grads + i), gate = lanes.read(gates + i), open = sigmoid(gate);
      lanes.write(grad_gates + i, grad * lanes.read(ups + i) * open * multiply_add(gate, 1 - open, spread(1)));
      lanes.write(grad_ups + i, grad * (gate * open));
    });
  });
}

OG_EXPORT int32_t OG_KERNEL(rotate)(const Rotation* call, int64_t, const double*) {
  return each_row(call->sizes[0] * call->sizes[1], call->sizes[2] * call->width, [&](int64_t line) {
    const Rotation r = *call;
    const int64_t outer = line / r.sizes[1], middle = line % r.sizes[1], half = r.width / 2;
    // The gradient turns the other way, and each half meets the sine that the other half met.
    const int64_t low_sin = r.inverse ? half : 0, high_sin = half - low_sin;
    const float sign = r.inverse ? 1 : -1;
    for (int64_t inner = 0; inner < r.sizes[2]; ++inner) {
      auto at = [&](const int64_t* strides) { return outer * strides[0] + middle * strides[1] + inner * strides[2]; };
      const Values x = values_at(&r, r.x, at(r.x_strides)), out = values_at(&r, r.out, at(r.out_strides));
      const float *cos = r.cos + at(r.cos_strides), *sin = r.sin + at(r.sin_strides);
      each_vector(half, [&](int64_t i, auto lanes) {
        Floats low = lanes.read(x + i), high = lanes.read(x + half + i);
        lanes.write(out + i, low * lanes.read(cos + i) + high * sign * lanes.read(sin + low_sin + i));
        lanes.write(out + half + i, high * lanes.read(cos + half + i) - low * sign * lanes.read(sin + high_sin + i));
      });
    }
  });
}

OG_EXPORT int32_t OG_KERNEL(softmax_chunk)(const Softmax* call, int64_t, const double*) {
  return each_row(call->rows, call->width, [&](int64_t row) {
    float* logits = call->logits + row * call->stride;
    const float top = largest_in(logits, call->width, call->top[row]);
    const float shift = top == -kInf ? 0 : top;  // a row that has met only -inf may yet meet a number
    const float shrink = call->shrink[row] = exponential(spread(call->top[row] - shift))[0];
    call->total[row] = call->total[row] * shrink + exponentiate<true>(logits, call->width, shift);
    call->top[row] = top;
  });
}

OG_EXPORT int32_t OG_KERNEL(exp_shifted)(const Shifted* call, int64_t, const double*) {
  return each_row(call->rows, call->width, [&](int64_t row) {
    exponentiate<false>(call->logits + row * call->stride, call->width, call->shift[row]);
  });
}
