// A weight in fp32, read from and written to a parameter and its master. kernels/masters.py is the same in operators.
#pragma once

#include "core/table.h"

namespace {

enum class Master : uint8_t {
  kNone,
  kFp32,
  kFp32UnlessEdited,  // where the parameter is not the rounded master, somebody wrote to it, and it wins
  kLowBits,           // the 16 bits that, added with their sign to a bf16 parameter's, give the fp32 value
  kStochastic,        // none either: a bf16 parameter is rounded up or down at random
};

// 16 random bits for each of kLanes consecutive counters.
OG_INLINE Bits random_bits(uint32_t counter) {
  Bits x;
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = lane;
  x += counter;
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x >> 16;
}

struct Weights {
  Format format;
  Master kind;
  char* param;
  char* master;
  uint32_t noise;  // for kStochastic: the counter of element 0

  int64_t master_bytes() const { return kind == Master::kLowBits ? 2 : 4; }

  OG_INLINE Floats read(int64_t i) const {
    if (kind == Master::kNone || kind == Master::kStochastic) return load_as(format, param, i);
    if (kind == Master::kLowBits) {
      Bits high = load_u16(param + 2 * i) << 16;
      Bits whole = high + (Bits)((Ints)(load_u16(master + 2 * i) << 16) >> 16);
      // Low bits left over from before an edit would turn a zero or an infinity into NaN.
      return magnitude_bits((Floats)whole) > kInfinity ? (Floats)high : (Floats)whole;
    }
    Floats exact = load<Floats>(master + 4 * i);
    if (kind == Master::kFp32) return exact;
    Floats stored = load_as(format, param, i);
    return round_to(format, exact) == stored ? exact : stored;
  }

  OG_INLINE void write(int64_t i, Floats x) const {
    if (kind == Master::kStochastic) return store_u16(param + 2 * i, (bits_for_rounding(x) + random_bits(noise + i)) >> 16);
    if (kind == Master::kLowBits) {
      // Ties round away from zero: to even, the low half would need a seventeenth bit.
      Bits bits = bits_for_rounding(x);
      store_u16(param + 2 * i, (bits + 0x8000) >> 16);
      store_u16(master + 2 * i, bits & 0xFFFF);
      return;
    }
    if (kind != Master::kNone) store(master + 4 * i, x);
    store_as(format, param, i, x);
  }
};

}  // namespace
