// Quantized weights to the 32-bit lanes that the matmul reads, sixteen values at a time.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

using std::int64_t;

enum Element : int64_t { INT8, E4M3, E2M1 };
constexpr int64_t GROUP = 16;

struct Weight {
  const uint8_t* codes;
  const void* scales;
  int64_t element, scales_are_e8m0, rows, columns, block_rows, block_columns;  // A block's 0 means "whole".

  int64_t row_bytes() const { return element == E2M1 ? (columns + 1) / 2 : columns; }

  // Where the scales of a row begin.
  int64_t scale_row(int64_t row) const {
    int64_t across = block_columns ? (columns + block_columns - 1) / block_columns : 1;
    return block_rows ? row / block_rows * across : 0;
  }

  float scale(int64_t index) const {
    if (!scales_are_e8m0) return static_cast<const float*>(scales)[index];
    uint32_t code = static_cast<const uint8_t*>(scales)[index];
    uint32_t bits = code << 23 | uint32_t(code == 0 || code == 255) << 22;  // 2^-127 and NaN
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }
};

// The next `wanted` bytes, with zeros past the end of the row.
template <int wanted>
inline __m128i load_bytes(const uint8_t* bytes, int64_t left) {
  __m128i loaded = _mm_setzero_si128();
  if (__builtin_expect(left >= wanted, 1)) {
    auto* whole = reinterpret_cast<const __m128i*>(bytes);
    return wanted == 16 ? _mm_loadu_si128(whole) : _mm_loadl_epi64(whole);
  }
  std::memcpy(&loaded, bytes, left);
  return loaded;
}

// Minifloats go through FP16, as in quant_methods/fp8.py and fp4.py.
template <Element element>
inline void widen_group(const uint8_t* row, int64_t column, int64_t row_bytes, float scale, float* out) {
  __m256 low, high;
  if constexpr (element == INT8) {
    __m128i codes = load_bytes<16>(row + column, row_bytes - column);
    low = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes));
    high = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128(codes, 8)));
  } else {
    __m256i halves;
    if constexpr (element == E4M3) {
      halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bytes<16>(row + column, row_bytes - column)), 7);
      halves &= _mm256_set1_epi16(~0x4000);
    } else {
      __m256i pairs = _mm256_cvtepu8_epi32(load_bytes<8>(row + column / 2, row_bytes - column / 2));
      halves = _mm256_srai_epi16(_mm256_slli_epi32(pairs, 12) | _mm256_slli_epi32(pairs, 24), 3);
      halves &= _mm256_set1_epi16(-0x7200);
    }
    constexpr float gain = element == E4M3 ? 1 << 8 : 1 << 14;
    low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * gain;
    high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * gain;
  }
  _mm256_storeu_ps(out, low * scale);
  _mm256_storeu_ps(out + 8, high * scale);
}

template <Element element>
inline void widen_as(const Weight& weight, int64_t row, int64_t start, int64_t stop, float* out) {
  const int64_t row_bytes = weight.row_bytes(), width = weight.block_columns ? weight.block_columns : stop;
  const uint8_t* codes = weight.codes + row * row_bytes;
  int64_t index = weight.scale_row(row) + (weight.block_columns ? start / width : 0);
  for (int64_t column = start, end = start - start % width + width; column < stop; end += width) {
    const float scale = weight.scale(index++);
    for (; column < std::min(end, stop); column += GROUP)
      widen_group<element>(codes, column, row_bytes, scale, out + column - start);
  }
}

// Columns `start` to `stop` of one row, scaled. `start` is a multiple of GROUP, and `out` is filled to one.
inline void widen(const Weight& weight, int64_t row, int64_t start, int64_t stop, float* out) {
  if (weight.element == INT8) return widen_as<INT8>(weight, row, start, stop, out);
  if (weight.element == E4M3) return widen_as<E4M3>(weight, row, start, stop, out);
  widen_as<E2M1>(weight, row, start, stop, out);
}

// The same for INT8 codes, unscaled, as pairs of 16-bit integers.
inline void widen(const Weight& weight, int64_t row, int64_t start, int64_t stop, int32_t* out) {
  const uint8_t* codes = weight.codes + row * weight.columns;
  for (int64_t column = start; column < stop; column += GROUP) {
    __m256i wide = _mm256_cvtepi8_epi16(load_bytes<16>(codes + column, weight.columns - column));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + (column - start) / 2), wide);
  }
}
