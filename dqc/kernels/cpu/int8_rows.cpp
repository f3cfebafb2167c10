// What comes before and after an INT8 matmul, each in one pass. Both give the bits of their torch twins.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

using std::int64_t;

constexpr int64_t WORTH_THREADS = 1 << 15;

// FP32 and BF16 values both arrive as their bits.
inline int32_t fp32_bits(uint32_t fp32) { return fp32; }
inline int32_t fp32_bits(uint16_t bf16) { return uint32_t(bf16) << 16; }

inline float from_bits(int32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

template <class Bits>
int quantize_rows(const Bits* x, int64_t rows, int64_t columns, int8_t* codes, float* scales, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * columns > WORTH_THREADS)
  for (int64_t m = 0; m < rows; ++m) {
    const Bits* __restrict row = x + m * columns;
    int8_t* __restrict out = codes + m * columns;
    int32_t top = 0;  // Magnitudes order as their bits do, with NaN above everything.
    for (int64_t k = 0; k < columns; ++k) top = std::max(top, fp32_bits(row[k]) & 0x7FFFFFFF);
    const float amax = from_bits(top);
    const float scale = std::clamp(amax / 127, FLT_MIN, float(FLT_MAX / 127.0 * (1 - double(FLT_EPSILON))));
    const bool finite = amax <= FLT_MAX;
    scales[m] = finite ? scale : NAN;
    if (!finite) std::fill_n(out, columns, 0);
    const int64_t count = finite ? columns : 0;
    for (int64_t k = 0; k < count; ++k) out[k] = int8_t(int32_t(std::nearbyint(from_bits(fp32_bits(row[k])) / scale)));
  }
  return 0;
}

extern "C" int quantize_fp32_rows(const uint32_t* x, int64_t rows, int64_t columns, int8_t* codes, float* scales,
                                  int64_t threads) {
  return quantize_rows(x, rows, columns, codes, scales, threads);
}

extern "C" int quantize_bf16_rows(const uint16_t* x, int64_t rows, int64_t columns, int8_t* codes, float* scales,
                                  int64_t threads) {
  return quantize_rows(x, rows, columns, codes, scales, threads);
}

// In place: `sums` comes in as INT32 and leaves as FP32.
extern "C" int rescale_in_place(char* sums, int64_t rows, int64_t channels, const float* __restrict row_scales,
                                const float* __restrict channel_scales, const float* __restrict bias, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * channels > WORTH_THREADS)
  for (int64_t m = 0; m < rows; ++m) {
    char* row = sums + 4 * m * channels;
    const float row_scale = row_scales[m];
    const int64_t count = channels;
#pragma omp simd
    for (int64_t n = 0; n < count; ++n) {
      int32_t sum;
      std::memcpy(&sum, row + 4 * n, 4);
      const float value = float(sum) * channel_scales[n] * row_scale + bias[n];
      std::memcpy(row + 4 * n, &value, 4);
    }
  }
  return 0;
}
