// The inner loop of matmuls and convolutions. Vectors run across a panel's rows, and a tile's lanes are broadcast.
#pragma once
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <memory>

using std::int64_t;

#ifdef __AVX512F__
constexpr int64_t LANES = 16, MICRO_ROWS = 12;  // 24 of 32 registers hold sums.
#else
constexpr int64_t LANES = 8, MICRO_ROWS = 6;  // 12 of 16.
#endif
constexpr int64_t PANEL_ROWS = 2 * LANES;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Pairs __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// A lane is one float, or two 16-bit integers. Unlike the 8-bit instruction, the 16-bit one cannot saturate.
#ifdef __AVX512F__
inline Floats multiply_add(Floats a, Floats b, Floats sums) { return _mm512_fmadd_ps(a, b, sums); }
inline Pairs multiply_add(Pairs a, Pairs b, Pairs sums) { return sums + Pairs(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#else
inline Floats multiply_add(Floats a, Floats b, Floats sums) { return _mm256_fmadd_ps(a, b, sums); }
inline Pairs multiply_add(Pairs a, Pairs b, Pairs sums) { return sums + Pairs(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
#endif

// With VNNI, a lane can be four bytes: signed in the panel, and unsigned in the tile.
typedef uint32_t Quads __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#if defined(__AVX512VNNI__)
#define HAS_VNNI
inline Quads multiply_add(Quads a, Quads b, Quads sums) { return Quads(_mm512_dpbusd_epi32(__m512i(sums), __m512i(b), __m512i(a))); }
#elif defined(__AVXVNNI__)
#define HAS_VNNI
inline Quads multiply_add(Quads a, Quads b, Quads sums) { return Quads(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(b), __m256i(a))); }
#endif

// left[ROWS], right[ROWS] += tile[ROWS][depth] × the two halves of panel[depth][PANEL_ROWS]
template <int64_t TILE_STRIDE, int ROWS, class Lane, class Vector>
__attribute__((always_inline)) inline void multiply_tile(const Lane* panel, const Lane* tile, int64_t depth,
                                                         Vector (&left)[ROWS], Vector (&right)[ROWS]) {
  for (int64_t k = 0; k < depth; ++k) {
    Vector a, b;
    __builtin_memcpy(&a, panel + k * PANEL_ROWS, sizeof a);
    __builtin_memcpy(&b, panel + k * PANEL_ROWS + LANES, sizeof b);
#pragma GCC unroll 12
    for (int n = 0; n < ROWS; ++n) {
      const Vector broadcast = tile[n * TILE_STRIDE + k] - Vector{};
      Vector left_sums = multiply_add(a, broadcast, left[n]), right_sums = multiply_add(b, broadcast, right[n]);
      asm("" : "+v"(left_sums), "+v"(right_sums));  // Or the compiler hoists every product, and spills the sums.
      left[n] = left_sums, right[n] = right_sums;
    }
  }
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Lane>
auto scratch(int64_t count) {
  void* memory = std::aligned_alloc(64, ceil_div(count * sizeof(Lane), 64) * 64);
  return std::unique_ptr<Lane[], decltype(&std::free)>(static_cast<Lane*>(memory), std::free);
}

// Eight lanes, as bits that a shuffle can move.
inline __m256 eight_lanes(const void* lanes) { return _mm256_loadu_ps(static_cast<const float*>(lanes)); }
inline __m256 eight_lanes(const int8_t* codes) {
  return __m256(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))));
}

// An 8×8 block of lanes. The strides count each side's own elements.
template <class Input, class Lane>
inline void transpose(const Input* from, int64_t from_stride, Lane* to, int64_t to_stride) {
  __m256 rows[8], mixed[8];
  for (int i = 0; i < 8; ++i) rows[i] = eight_lanes(from + i * from_stride);
  for (int i = 0; i < 8; i += 2)
    mixed[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]), mixed[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  for (int i = 0; i < 4; ++i) {
    const __m256 a = mixed[i / 2 * 4 + i % 2], b = mixed[i / 2 * 4 + i % 2 + 2];
    rows[2 * i] = _mm256_shuffle_ps(a, b, 0x44), rows[2 * i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    _mm256_storeu_ps(reinterpret_cast<float*>(to + i * to_stride), _mm256_permute2f128_ps(rows[i], rows[i + 4], 0x20));
    _mm256_storeu_ps(reinterpret_cast<float*>(to + (i + 4) * to_stride), _mm256_permute2f128_ps(rows[i], rows[i + 4], 0x31));
  }
}
