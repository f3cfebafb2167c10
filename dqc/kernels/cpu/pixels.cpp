// What comes before an INT8 convolution, on pictures whose channels are last. The twins are in kernels/convolution.py.
#include "int8_rows.h"
#include "micro_tile.h"

// x / (1 + e^-x), within a few last bits.
inline Floats silu(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f, LOG2_E = 1.44269504f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
  const auto all = [](float value) { return value - Floats{}; };
  const Floats power = x > 87 ? all(-87) : x < -87 ? all(87) : -x;
  // e^power = 2^twos × e^rest. Beside so large a number as ROUNDER, `twos` is the mantissa's last bits.
  const Floats shifted = multiply_add(power, all(LOG2_E), all(ROUNDER)), twos = shifted - ROUNDER;
  const Floats rest = multiply_add(twos, all(-LN2_LOW), multiply_add(twos, all(-LN2_HIGH), power));
  Floats series = all(1 / 720.f);
  for (const float term : {1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f}) series = multiply_add(series, rest, all(term));
  return x / multiply_add(series, Floats((Quads(shifted) << 23) + 0x3F800000), all(1));
}

template <class Value>
float inverse_length(const Value* pixel, int64_t channels) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t c = 0; c < channels; ++c) squares += widened(pixel[c]) * widened(pixel[c]);
  return 1 / std::max(std::sqrt(squares), 1e-12f);
}

// With `gains` and `shifts`, each [samples][channels], a pixel is first normalized and put through SiLU.
template <class Value>
int quantize_pixels(const Value* x, int64_t samples, int64_t pixels, int64_t channels, int64_t group, const float* gains,
                    const float* shifts, bool to_unit_length, int8_t* codes, float* scales, int64_t threads) {
  // A few pixels go through each stage together, so that one's chain of operations hides behind another's.
  constexpr int64_t RUN = 16;
  const int64_t per_thread = RUN * channels, runs = ceil_div(pixels, RUN);
  const auto memory = scratch<float>(threads * per_thread);
  if (!memory) return 1;
  std::fill_n(memory.get(), threads * per_thread, 0);
#pragma omp parallel for num_threads(threads) if (samples * pixels * channels > WORTH_THREADS)
  for (int64_t run = 0; run < samples * runs; ++run) {
    const int64_t sample = run / runs, first = sample * pixels + run % runs * RUN;
    const int64_t count = std::min(RUN, (sample + 1) * pixels - first);
    float* values = memory.get() + omp_get_thread_num() * per_thread;
    for (int64_t m = 0; m < count; ++m) {
      const Value* __restrict pixel = x + (first + m) * channels;
      float* __restrict row = values + m * channels;
      if (gains) {
        const float *gain = gains + sample * channels, *shift = shifts + sample * channels;
        const float factor = to_unit_length ? inverse_length(pixel, channels) : 1;
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c) row[c] = widened(pixel[c]) * factor * gain[c] + shift[c];
      } else {
        for (int64_t c = 0; c < channels; ++c) row[c] = widened(pixel[c]);
      }
    }
    Floats* vectors = reinterpret_cast<Floats*>(values);
    for (int64_t k = 0; gains && k < ceil_div(count * channels, LANES); ++k) vectors[k] = silu(vectors[k]);
    if (group) rotate(values, count * channels, group);
    for (int64_t m = 0; m < count; ++m)
      scales[first + m] = quantize_row(values + m * channels, channels, codes + (first + m) * channels);
  }
  return 0;
}

// sums[samples][parts][2][channels] += each channel's sum and sum of squares, over each part of a sample's pixels.
template <class Value>
int sum_channels(const Value* x, int64_t samples, int64_t pixels, int64_t channels, int64_t parts, double* sums,
                 int64_t threads) {
#pragma omp parallel for num_threads(threads) if (samples * pixels * channels > WORTH_THREADS)
  for (int64_t task = 0; task < samples * parts; ++task) {
    const int64_t part = task % parts;
    double *plain = sums + 2 * task * channels, *squares = plain + channels;
    for (int64_t m = part * pixels / parts; m < (part + 1) * pixels / parts; ++m) {
      const Value* pixel = x + (task / parts * pixels + m) * channels;
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        const double value = widened(pixel[c]);
        plain[c] += value, squares[c] += value * value;
      }
    }
  }
  return 0;
}

extern "C" int quantize_pixels(const void* x, int64_t is_bf16, int64_t samples, int64_t pixels, int64_t channels,
                               int64_t group, const float* gains, const float* shifts, int64_t to_unit_length,
                               int8_t* codes, float* scales, int64_t threads) {
  const auto run = [&](auto* values) {
    return quantize_pixels(values, samples, pixels, channels, group, gains, shifts, to_unit_length, codes, scales, threads);
  };
  return is_bf16 ? run(static_cast<const uint16_t*>(x)) : run(static_cast<const float*>(x));
}

extern "C" int sum_channels(const void* x, int64_t is_bf16, int64_t samples, int64_t pixels, int64_t channels,
                            int64_t parts, double* sums, int64_t threads) {
  const auto run = [&](auto* values) { return sum_channels(values, samples, pixels, channels, parts, sums, threads); };
  return is_bf16 ? run(static_cast<const uint16_t*>(x)) : run(static_cast<const float*>(x));
}
