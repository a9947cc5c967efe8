// Frozen weights in 4 or 8 bits. A value is what its code stands for, times the scale of its block.
// kernels/codecs.py describes the schemes, and checks that a block is a whole number of the widest vectors.
#include "core/table.h"

namespace {

enum class Scheme : int64_t { kNf4, kMxfp4, kFp8, kInt8 };

struct Decode {
  char* values;
  const uint8_t* codes;
  const uint8_t* scales;
  const float* levels;  // what each of the 16 codes stands for
  Scheme scheme;
  int64_t format;
  int64_t rows, blocks, block;  // the blocks in a row, and the values in a block
  int64_t codes_stride, scales_stride;  // in bytes
};

struct Encode {
  uint8_t* codes;
  const float* values;
  const float* factors;  // one for each block, which brings its values between -1 and 1
  const float* edges;  // the 15 points halfway between neighbouring levels
  int64_t blocks, block;
};

constexpr int64_t kTaskValues = 32 << 10;

class Levels {
 public:
  explicit Levels(const float* levels) { std::memcpy(parts_, levels, sizeof parts_); }

  OG_INLINE Floats operator[](Ints codes) const {
#if !defined(__clang__) && defined(OG_ISA_AVX512)
    return __builtin_shuffle(parts_[0], codes);
#elif !defined(__clang__) && defined(OG_ISA_AVX2)
    return __builtin_shuffle(parts_[0], parts_[1], codes);
#elif !defined(__clang__) && defined(OG_ISA_NEON)
    return codes < 8 ? __builtin_shuffle(parts_[0], parts_[1], codes) : __builtin_shuffle(parts_[2], parts_[3], codes);
#else
    Floats found;
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = load<float>((const char*)parts_ + 4 * codes[lane]);
    return found;
#endif
  }

 private:
  Floats parts_[16 / kLanes];
};

constexpr int32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Each lane takes the 32-bit word that has its code, and shifts that down.
template <bool kHighFirst>
OG_INLINE Ints load_nibbles(const uint8_t* from) {
  const Ints lane = load<Ints>(kLaneNumbers);
  Ints words = splat(kLanes == 4 ? load<uint16_t>(from) : load<int32_t>(from));
  if (kLanes == 16) words = lane < 8 ? words : splat(load<int32_t>(from + 4));
  return (words >> (((lane & 7) ^ int{kHighFirst}) * 4)) & 15;
}

// E4M3 has no infinity, and one NaN of each sign.
OG_INLINE Floats load_fp8(const uint8_t* from) {
  Bits code = load_u8(from);
  Ints size = (Ints)code & 0x7F;
  Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-9f);
  Ints wide = size < 8 ? subnormal : size < 0x7F ? (size << 20) + ((127 - 7) << 23) : splat(0x7FC00000);
  return (Floats)((Bits)wide | (code >> 7 << 31));
}

OG_INLINE Floats load_int8(const uint8_t* from) { return __builtin_convertvector((Ints)(load_u8(from) << 24) >> 24, Floats); }

OG_INLINE float power_of_two(uint8_t exponent) {
  const uint32_t bits = exponent ? uint32_t{exponent} << 23 : 1 << 22;
  return load<float>(&bits);
}

template <Scheme kScheme, Format kFormat>
void decode_row(const Decode call, int64_t row) {
  const Levels levels(call.levels);
  const uint8_t* codes = call.codes + row * call.codes_stride;
  const uint8_t* scales = call.scales + row * call.scales_stride;
  char* values = call.values + row * call.blocks * call.block * item_bytes(kFormat);
  for (int64_t at = 0; at < call.blocks; ++at) {
    const float scale = kScheme == Scheme::kMxfp4 ? power_of_two(scales[at]) : load<float>(scales + 4 * at);
    for (int64_t i = at * call.block; i < (at + 1) * call.block; i += kLanes) {
      Floats level;
      if (kScheme == Scheme::kFp8) level = load_fp8(codes + i);
      else if (kScheme == Scheme::kInt8) level = load_int8(codes + i);
      else level = levels[load_nibbles<kScheme == Scheme::kNf4>(codes + i / 2)];
      store_as(kFormat, values, i, level * scale);
    }
  }
}

using RowFunction = void (*)(Decode, int64_t);

template <Scheme kScheme>
constexpr RowFunction kByFormat[] = {
    decode_row<kScheme, Format::kFp32>, decode_row<kScheme, Format::kBf16>, decode_row<kScheme, Format::kFp16>};

// Calls each(i) for i in [0, count), in tasks of about kTaskValues values.
template <class Each>
void in_tasks(int64_t count, int64_t values_each, const Each& each) {
  const int64_t step = std::max<int64_t>(1, kTaskValues / values_each);
  og::for_each_task((count + step - 1) / step, [&](int64_t task) {
    for (int64_t i = task * step; i < std::min(count, (task + 1) * step); ++i) each(i);
  });
}

}  // namespace

OG_EXPORT int32_t OG_KERNEL(decode_blocks)(const Decode* call, int64_t, const double*) {
  const RowFunction* by_scheme[] = {
      kByFormat<Scheme::kNf4>, kByFormat<Scheme::kMxfp4>, kByFormat<Scheme::kFp8>, kByFormat<Scheme::kInt8>};
  const RowFunction decode = by_scheme[static_cast<int64_t>(call->scheme)][call->format];
  in_tasks(call->rows, call->blocks * call->block, [&](int64_t row) { decode(*call, row); });
  return 1;
}

OG_EXPORT int32_t OG_KERNEL(encode_nf4)(const Encode* given, int64_t, const double*) {
  const Encode call = *given;
  in_tasks(call.blocks, call.block, [&](int64_t at) {
    for (int64_t i = at * call.block; i < (at + 1) * call.block; i += kLanes) {
      const Floats scaled = load<Floats>(call.values + i) * call.factors[at];
      Ints code = splat(15);
      for (int edge = 0; edge < 15; ++edge) code += scaled <= call.edges[edge];  // a true comparison is -1
      uint8_t codes[kLanes];
      store_u8(codes, (Bits)code);
      for (int pair = 0; pair < kLanes / 2; ++pair) call.codes[i / 2 + pair] = codes[2 * pair] << 4 | codes[2 * pair + 1];
    }
  });
  return 1;
}
