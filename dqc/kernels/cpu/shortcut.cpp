// Whole small layers, from the kernels in the other files. See layers/product.py.
#include <array>
#include <new>
#include <vector>

#include "widen.h"

extern "C" {
int quantize_fp32_rows(const float*, int64_t, int64_t, int64_t, int8_t*, float*, int64_t);
int quantize_bf16_rows(const uint16_t*, int64_t, int64_t, int64_t, int8_t*, float*, int64_t);
int rotate_groups(const float*, int64_t, int64_t, float*, int64_t);
int float_matmul(const float*, int64_t, const Weight*, float*, int64_t);
int int8_linear(const int8_t*, const float*, const int8_t*, const float*, const float*, int64_t, int64_t, int64_t, char*,
                int64_t);
}

// The input is quantized unless it is, byte for byte, the one that this thread quantized last.
extern "C" int int8_layer(const char* x, const int8_t* codes, const float* channel_scales, const float* bias, char* out,
                          int64_t rows, int64_t channels, int64_t columns, int64_t group, int64_t is_bf16,
                          int64_t threads) try {
  thread_local struct {
    std::array<int64_t, 4> form;
    std::vector<char> input;
    std::vector<int8_t> codes;
    std::vector<float> scales;
  } last;
  const std::array<int64_t, 4> form{rows, columns, group, is_bf16};
  const int64_t bytes = rows * columns * (is_bf16 ? 2 : 4);
  if (last.form != form || std::memcmp(last.input.data(), x, bytes)) {
    last.form = {};
    last.input.assign(x, x + bytes), last.codes.resize(rows * columns), last.scales.resize(rows);
    const auto quantize = [&](auto kernel, auto* values) {
      return kernel(values, rows, columns, group, last.codes.data(), last.scales.data(), threads);
    };
    if (is_bf16 ? quantize(quantize_bf16_rows, reinterpret_cast<const uint16_t*>(x))
                : quantize(quantize_fp32_rows, reinterpret_cast<const float*>(x)))
      return 1;
    last.form = form;
  }
  const std::vector<float> zeros(bias ? 0 : channels);
  return int8_linear(last.codes.data(), last.scales.data(), codes, channel_scales, bias ? bias : zeros.data(), rows,
                     channels, columns, out, threads);
} catch (const std::bad_alloc&) {
  return 1;
}

extern "C" int weight_only_int8_layer(const float* x, const uint8_t* codes, const float* channel_scales,
                                      const float* bias, float* out, int64_t rows, int64_t channels, int64_t columns,
                                      int64_t group, int64_t threads) try {
  std::vector<float> rotated(group ? rows * columns : 0);
  if (group) rotate_groups(x, rows * columns, group, rotated.data(), threads);
  const Weight weight{codes, channel_scales, INT8, false, channels, columns, 1, 0};
  if (float_matmul(group ? rotated.data() : x, rows, &weight, out, threads)) return 1;
  for (int64_t m = 0; bias && m < rows; ++m)
    for (int64_t n = 0; n < channels; ++n) out[m * channels + n] += bias[n];
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
