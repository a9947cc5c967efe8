// The contract between the shared-memory engine and the reduction kernel of each instruction set.
#pragma once

#include <cstdint>

namespace og {

// These numbers are repeated in kernels/comm.py.
enum class ReduceType : int64_t { kFloat32, kFloat16, kBfloat16, kFloat64, kInt32, kInt64 };
enum class ReduceOp : int64_t { kSum, kMax, kMin };

struct Reduction {
  ReduceType type;
  ReduceOp op;
  int64_t term_size;   // bytes of one value of a term
  int64_t out_size;    // the same, or 4 where 16-bit terms give an fp32 result
  int64_t accumulate;  // whether the result is combined with what `out` holds
};

// out[i] = terms[0][first + i] op terms[1][first + i] op ..., from left to right, for i in [0, count).
using ReduceKernel = void (*)(const Reduction* how, const char* const* terms, int64_t term_count, int64_t first,
                              int64_t count, char* out);

}  // namespace og
