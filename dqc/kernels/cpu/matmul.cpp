// Inputs × a quantized weight. The weight is dequantized one cache-sized tile at a time, so no whole copy exists.
// Vectors run across tokens and weights are broadcast, which lets a tile stay in the weight's own layout.
#include <omp.h>

#include <memory>
#include <type_traits>

#include "micro_tile.h"
#include "widen.h"

constexpr int64_t MICRO_CHANNELS = MICRO_ROWS;
// A panel of inputs stays in L1, and a tile with its sums in L2.
constexpr int64_t TILE_DEPTH = 256, TILE_CHANNELS = 96, BLOCK_ROWS = 512;
// Up to here, a panel would be mostly padding.
constexpr int64_t FEW_ROWS = 6;

inline float lane_at(const float* row, int64_t lane, int64_t) { return row[lane]; }
inline int32_t lane_at(const int8_t* row, int64_t lane, int64_t columns) {
  uint32_t odd = 2 * lane + 1 < columns ? uint16_t(row[2 * lane + 1]) : 0;
  return uint16_t(row[2 * lane]) | odd << 16;
}

// sums[MICRO_CHANNELS][PANEL_ROWS] += tile[MICRO_CHANNELS][depth] × panel[depth][PANEL_ROWS]
template <class Lane>
__attribute__((noinline)) void accumulate(const Lane* panel, const Lane* tile, int64_t depth, Lane* sums) {
  using Vector = std::conditional_t<std::is_same_v<Lane, float>, Floats, Pairs>;
  Vector left[MICRO_CHANNELS] = {}, right[MICRO_CHANNELS] = {};
  multiply_tile<TILE_DEPTH>(panel, tile, depth, left, right);
#pragma GCC unroll 12
  for (int n = 0; n < MICRO_CHANNELS; ++n) {
    reinterpret_cast<Vector*>(sums)[2 * n] += left[n];
    reinterpret_cast<Vector*>(sums)[2 * n + 1] += right[n];
  }
}

template <class Input>
void pack_panel(const Input* x, int64_t rows, int64_t columns, int64_t depth, decltype(lane_at(x, 0, 0))* panel) {
  constexpr int64_t per_lane = std::is_same_v<Input, float> ? 1 : 2;
  if (rows < PANEL_ROWS) std::fill_n(panel, depth * PANEL_ROWS, 0);
  const int64_t height = std::min(rows, PANEL_ROWS), whole_rows = height / 8 * 8, whole_depth = columns / per_lane / 8 * 8;
  for (int64_t k = 0; k < whole_depth; k += 8)
    for (int64_t m = 0; m < whole_rows; m += 8)
      transpose(x + m * columns + k * per_lane, columns, panel + k * PANEL_ROWS + m, PANEL_ROWS);
  for (int64_t m = 0; m < height; ++m)
    for (int64_t k = m < whole_rows ? whole_depth : 0; k < depth; ++k)
      panel[k * PANEL_ROWS + m] = lane_at(x + m * columns, k, columns);
}

// From sums[panel][step][PANEL_ROWS] to rows of the output.
template <class Lane>
void unpack_sums(const Lane* sums, int64_t height, int64_t channels, int64_t step, Lane* out, int64_t out_stride) {
  const auto at = [&](int64_t m, int64_t n) { return sums + (m - m % PANEL_ROWS) * step + n * PANEL_ROWS + m % PANEL_ROWS; };
  const int64_t whole_rows = height / 8 * 8, whole_channels = channels / 8 * 8;
  for (int64_t m = 0; m < whole_rows; m += 8)
    for (int64_t n = 0; n < whole_channels; n += 8) transpose(at(m, n), PANEL_ROWS, out + m * out_stride + n, out_stride);
  for (int64_t m = 0; m < height; ++m)
    for (int64_t n = m < whole_rows ? whole_channels : 0; n < channels; ++n) out[m * out_stride + n] = *at(m, n);
}

// Each output is one thread's sum in a fixed order, so the result does not depend on the number of threads.
template <class Input>
int tiled_matmul(const Input* x, int64_t rows, const Weight& weight, decltype(lane_at(x, 0, 0))* out, int threads) {
  using Lane = decltype(lane_at(x, 0, 0));
  constexpr int64_t per_lane = std::is_same_v<Lane, float> ? 1 : 2;
  const int64_t columns = weight.columns, depth = ceil_div(columns, per_lane);
  const int64_t step = std::min(TILE_CHANNELS, ceil_div(weight.rows, threads * MICRO_CHANNELS) * MICRO_CHANNELS);
  const int64_t most_rows = ceil_div(std::min(rows, BLOCK_ROWS), PANEL_ROWS) * PANEL_ROWS;
  const int64_t per_thread = step * (TILE_DEPTH + most_rows);
  const auto memory = scratch<Lane>(most_rows * depth + threads * per_thread);
  if (!memory) return 1;
  Lane* packed = memory.get();

#pragma omp parallel num_threads(threads)
  for (int64_t top = 0; top < rows; top += BLOCK_ROWS) {
    const int64_t height = std::min(BLOCK_ROWS, rows - top);
    Lane* tile = packed + most_rows * depth + omp_get_thread_num() * per_thread;
    Lane* sums = tile + step * TILE_DEPTH;  // [panel][channel][PANEL_ROWS]
#pragma omp for
    for (int64_t m = 0; m < height; m += PANEL_ROWS)
      pack_panel(x + (top + m) * columns, height - m, columns, depth, packed + m * depth);
#pragma omp for schedule(dynamic)
    for (int64_t first = 0; first < weight.rows; first += step) {
      const int64_t channels = std::min(step, weight.rows - first);
      std::fill_n(sums, step * most_rows, 0);
      std::fill(tile + channels * TILE_DEPTH, sums, 0);
      for (int64_t k = 0; k < depth; k += TILE_DEPTH) {
        const int64_t stop = std::min((k + TILE_DEPTH) * per_lane, columns);
        for (int64_t n = 0; n < channels; ++n) widen(weight, first + n, k * per_lane, stop, tile + n * TILE_DEPTH);
        for (int64_t m = 0; m < height; m += PANEL_ROWS)
          for (int64_t n = 0; n < channels; n += MICRO_CHANNELS)
            accumulate(packed + m * depth + k * PANEL_ROWS, tile + n * TILE_DEPTH, std::min(TILE_DEPTH, depth - k),
                       sums + m * step + n * PANEL_ROWS);
      }
      unpack_sums(sums, height, channels, step, out + top * weight.rows + first, weight.rows);
    }
  }
  return 0;
}

inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums[4] = {};
  int64_t k = 0;
  for (; k + 4 * LANES <= count; k += 4 * LANES)
    for (int i = 0; i < 4; ++i)
      sums[i] = multiply_add(reinterpret_cast<const Floats*>(a + k)[i], reinterpret_cast<const Floats*>(b + k)[i], sums[i]);
  const Floats all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (int i = 0; i < LANES; ++i) total += all[i];
  for (; k < count; ++k) total += a[k] * b[k];
  return total;
}

void few_rows_matmul(const float* x, int64_t rows, const Weight& weight, float* out, int threads) {
  constexpr int64_t STRETCH = 2048;
#pragma omp parallel for num_threads(threads)
  for (int64_t n = 0; n < weight.rows; ++n) {
    alignas(64) float values[STRETCH];
    float sums[FEW_ROWS] = {};
    for (int64_t k = 0; k < weight.columns; k += STRETCH) {
      const int64_t count = std::min(STRETCH, weight.columns - k);
      widen(weight, n, k, k + count, values);
      for (int64_t m = 0; m < rows; ++m) sums[m] += dot(x + m * weight.columns + k, values, count);
    }
    for (int64_t m = 0; m < rows; ++m) out[m * weight.rows + n] = sums[m];
  }
}

// Both return 1 if there is no memory for the scratch space.
extern "C" int float_matmul(const float* x, int64_t rows, const Weight* weight, float* out, int64_t threads) {
  if (rows > FEW_ROWS) return tiled_matmul(x, rows, *weight, out, threads);
  few_rows_matmul(x, rows, *weight, out, threads);
  return 0;
}

extern "C" int int8_matmul(const int8_t* x, int64_t rows, const Weight* weight, int32_t* out, int64_t threads) {
  return tiled_matmul(x, rows, *weight, out, threads);
}

extern "C" int rescale_in_place(char*, int64_t, int64_t, const float*, const float*, const float*, int64_t);

// `int8_matmul` and then `rescale_in_place`, since each call from Python costs as much as a small layer's work.
extern "C" int int8_linear(const int8_t* x, const float* row_scales, const int8_t* codes, const float* channel_scales,
                           const float* bias, int64_t rows, int64_t channels, int64_t columns, char* out, int64_t threads) {
  const Weight weight{reinterpret_cast<const uint8_t*>(codes), nullptr, {}, {}, channels, columns};
  return tiled_matmul(x, rows, weight, reinterpret_cast<int32_t*>(out), threads) ||
         rescale_in_place(out, rows, channels, row_scales, channel_scales, bias, threads);
}
