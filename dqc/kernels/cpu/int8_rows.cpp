// What comes before and after an INT8 matmul, each in one pass. Both give the bits of their torch twins.
#include "int8_rows.h"

template <class Value>
int quantize_rows(const Value* x, int64_t rows, int64_t columns, int64_t group, int8_t* codes, float* scales,
                  int64_t threads) {
  const std::unique_ptr<float[]> scratch(new (std::nothrow) float[group ? threads * columns : 0]);
  if (!scratch) return 1;
#pragma omp parallel for num_threads(threads) if (rows * columns > WORTH_THREADS)
  for (int64_t m = 0; m < rows; ++m) {
    const Value* row = x + m * columns;
    if (group) {
      float* rotated = scratch.get() + omp_get_thread_num() * columns;
      std::transform(row, row + columns, rotated, widened<Value>);
      rotate(rotated, columns, group);
      scales[m] = quantize_row(rotated, columns, codes + m * columns);
    } else {
      scales[m] = quantize_row(row, columns, codes + m * columns);
    }
  }
  return 0;
}

extern "C" int quantize_fp32_rows(const float* x, int64_t rows, int64_t columns, int64_t group, int8_t* codes,
                                  float* scales, int64_t threads) {
  return quantize_rows(x, rows, columns, group, codes, scales, threads);
}

extern "C" int quantize_bf16_rows(const uint16_t* x, int64_t rows, int64_t columns, int64_t group, int8_t* codes,
                                  float* scales, int64_t threads) {
  return quantize_rows(x, rows, columns, group, codes, scales, threads);
}

// For weight-only layers, whose values are rotated but not quantized. `group` divides `count`.
extern "C" int rotate_groups(const float* x, int64_t count, int64_t group, float* out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
  for (int64_t first = 0; first < count; first += group) {
    std::copy_n(x + first, group, out + first);
    rotate(out + first, group, group);
  }
  return 0;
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
