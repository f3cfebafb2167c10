// Rotate and quantize one row: a token's features, or a pixel's channels.
#pragma once
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

using std::int64_t;

constexpr int64_t WORTH_THREADS = 1 << 15;

inline int32_t fp32_bits(float value) {
  int32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}

inline int32_t fp32_bits(uint16_t bf16) { return uint32_t(bf16) << 16; }

inline float from_bits(int32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

template <class Value>
float widened(Value value) {
  return from_bits(fp32_bits(value));
}

template <int64_t STRIDE>
inline void rotation_pass(float* values, int64_t count) {
  typedef float Run __attribute__((vector_size(4 * std::min<int64_t>(STRIDE, 8)), aligned(4), may_alias));
  constexpr int64_t RUNS = 4 * STRIDE / sizeof(Run);
  for (int64_t first = 0; first < count; first += 4 * STRIDE)
    for (Run *at = reinterpret_cast<Run*>(values + first), *stop = at + RUNS; at < stop; ++at) {
      const Run a = at[0], b = at[RUNS], c = at[2 * RUNS], d = at[3 * RUNS];
      const Run half = ((a + b) + (c + d)) * 0.5f;
      at[0] = half - d, at[RUNS] = half - c, at[2 * RUNS] = half - b, at[3 * RUNS] = half - a;
    }
}

// The sums of quant_methods/rotation.py, in its order. `group` divides `count`, and is at most 256.
inline void rotate(float* values, int64_t count, int64_t group) {
  int64_t k = 0;
  for (; k + 8 <= count; k += 8) {
    const __m256 fours = _mm256_loadu_ps(values + k), pairs = fours + _mm256_permute_ps(fours, 0b10110001);
    const __m256 half = (pairs + _mm256_permute_ps(pairs, 0b01001110)) * 0.5f;
    _mm256_storeu_ps(values + k, half - _mm256_permute_ps(fours, 0b00011011));
  }
  rotation_pass<1>(values + k, count - k);
  if (group > 4) rotation_pass<4>(values, count);
  if (group > 16) rotation_pass<16>(values, count);
  if (group > 64) rotation_pass<64>(values, count);
}

// Returns the row's scale.
template <class Value>
float quantize_row(const Value* __restrict row, int64_t columns, int8_t* __restrict out) {
  int32_t top = 0;  // Magnitudes order as their bits do, with NaN above everything.
  for (int64_t k = 0; k < columns; ++k) top = std::max(top, fp32_bits(row[k]) & 0x7FFFFFFF);
  const float amax = from_bits(top);
  if (!(amax <= FLT_MAX)) return std::fill_n(out, columns, 0), NAN;
  const float scale = std::clamp(amax / 127, FLT_MIN, float(FLT_MAX / 127.0 * (1 - double(FLT_EPSILON))));
  for (int64_t k = 0; k < columns; ++k) out[k] = int8_t(int32_t(std::nearbyint(widened(row[k]) / scale)));
  return scale;
}
