// INT8 pixels, each with its own scale, convolved with an INT8 weight. The twin is in kernels/convolution.py.
// Vectors run across output channels and pixels are broadcast. A thread copies one cache-sized patch of the picture at
// a time, and each tap reads that patch at an offset, so nothing is unfolded.
#include <type_traits>

#include "int8_rows.h"
#include "micro_tile.h"

// A pixel's channels are kept in chunks of this many lanes, so that the inner loop's addresses are constants.
constexpr int64_t CHUNK = 8;
// A patch stays in L2, beside one panel of the weight.
constexpr int64_t PATCH_BYTES = 320 << 10, PATCH_WIDTH = 48, MOST_PATCH_ROWS = 16;

struct Axis {
  int64_t length, outputs, taps, stride, dilation, padding;

  int64_t source(int64_t output, int64_t tap) const { return output * stride + tap * dilation - padding; }
  int64_t reach(int64_t count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
  bool holds(int64_t place) const { return 0 <= place && place < length; }
};

struct Convolution {
  const int8_t* codes;  // [samples][frames][rows][columns][in_channels]
  const float* pixel_scales;
  const int8_t* weight;  // [out_channels][zoom][zoom][taps][in_channels]
  const float *channel_scales, *bias;
  const void* residual;  // Null, or shaped as `out`.
  void* out;
  // At a zoom of 2, each place has 2×2 outputs. Each of those phases has its own taps, which start one pixel further on.
  int64_t is_bf16, samples, in_channels, out_channels, zoom;
  Axis frames, rows, columns;
};

inline void narrow(float value, float& out) { out = value; }
inline void narrow(float value, uint16_t& bf16) {
  const uint32_t bits = fp32_bits(value);
  bf16 = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// A lane of int32_t holds two 16-bit codes. One of uint32_t holds four bytes, and a pixel's have 128 added.
template <class Lane>
class Convolver : Convolution {
  static constexpr bool IS_VNNI = std::is_same_v<Lane, uint32_t>;
  using Vector = std::conditional_t<IS_VNNI, Quads, Pairs>;
  typedef std::conditional_t<IS_VNNI, int8_t, int16_t> __attribute__((may_alias)) Code;
  static constexpr int64_t CHUNK_CODES = 4 * CHUNK / sizeof(Code), UNIT = MICRO_ROWS / 3;

  // Of one sample and one output frame, from this row and column on.
  struct Patch {
    int64_t sample, frame, top, left, height, width;
    Lane* lanes;    // [frame's tap][row][chunk][slot][CHUNK]
    float* scales;  // [frame's tap][row][slot]
  };

  const int64_t chunks = ceil_div(in_channels, CHUNK_CODES), panels = ceil_div(out_channels, PANEL_ROWS);
  const int64_t taps = frames.taps * rows.taps * columns.taps, phases = zoom * zoom;
  // A tap's part of a panel starts with its sums' first values, which cancel the 128.
  const int64_t tap_lanes = (1 + chunks * CHUNK) * PANEL_ROWS;
  const int64_t patch_width = ceil_div(ceil_div(columns.outputs, ceil_div(columns.outputs, PATCH_WIDTH)), MICRO_ROWS) * MICRO_ROWS;
  // Under a stride, columns are dealt into that many runs of slots, so that each tap reads neighbours.
  const int64_t run_slots = ceil_div(columns.reach(patch_width) + zoom - 1, columns.stride), slots = run_slots * columns.stride;
  const int64_t rows_in_cache = PATCH_BYTES / (frames.taps * chunks * slots * 4 * CHUNK);
  const int64_t patch_height = std::clamp<int64_t>((rows_in_cache - rows.reach(1)) / rows.stride + 1, 2, MOST_PATCH_ROWS);
  const int64_t patch_rows = rows.reach(patch_height) + zoom - 1;

  int64_t slot_of(int64_t column) const { return column % columns.stride * run_slots + column / columns.stride; }

  void pack_tap(int64_t first_channel, int64_t tap, Lane* staged, Lane* packed) const {
    const int64_t depth = chunks * CHUNK, count = in_channels;
    std::fill_n(staged, PANEL_ROWS * depth, 0);
    std::fill_n(packed, PANEL_ROWS, 0);
    for (int64_t n = 0; n < std::min(PANEL_ROWS, out_channels - first_channel); ++n) {
      const int8_t* __restrict from = weight + ((first_channel + n) * phases * taps + tap) * count;
      Code* __restrict to = reinterpret_cast<Code*>(staged + n * depth);
      int32_t sum = 0;
      for (int64_t c = 0; c < count; ++c) to[c] = from[c], sum += from[c];
      if (IS_VNNI) packed[n] = -128 * sum;
    }
    for (int64_t k = 0; k < depth; k += 8)
      for (int64_t n = 0; n < PANEL_ROWS; n += 8)
        transpose(staged + n * depth + k, depth, packed + (1 + k) * PANEL_ROWS + n, PANEL_ROWS);
  }

  static void copy_chunk(const int8_t* __restrict from, int64_t count, Lane* lanes) {
    Code* __restrict to = reinterpret_cast<Code*>(lanes);
    for (int64_t c = 0; c < count; ++c) to[c] = IS_VNNI ? from[c] ^ 0x80 : from[c];
  }

  // Padding has a scale of 0, and the weight is 0 beyond the last channel, so no stale lane there counts.
  void fill(const Patch& patch) const {
    const int64_t whole = in_channels / CHUNK_CODES, rest = in_channels % CHUNK_CODES, chunk_stride = slots * CHUNK;
    const int64_t height = rows.reach(patch.height) + zoom - 1, width = columns.reach(patch.width) + zoom - 1;
    std::fill_n(patch.scales, frames.taps * patch_rows * slots, 0);
    for (int64_t tap = 0; tap < frames.taps; ++tap)
      for (int64_t row = 0; row < height; ++row) {
        const int64_t z = frames.source(patch.frame, tap), y = rows.source(patch.top, 0) + row, line = tap * patch_rows + row;
        if (!frames.holds(z) || !rows.holds(y)) continue;
        for (int64_t column = 0; column < width; ++column) {
          const int64_t x = columns.source(patch.left, 0) + column, slot = columns.stride == 1 ? column : slot_of(column);
          if (!columns.holds(x)) continue;
          const int64_t pixel = ((patch.sample * frames.length + z) * rows.length + y) * columns.length + x;
          const int8_t* from = codes + pixel * in_channels;
          Lane* to = patch.lanes + line * chunks * chunk_stride + slot * CHUNK;
          patch.scales[line * slots + slot] = pixel_scales[pixel];
          for (int64_t k = 0; k < whole; ++k) copy_chunk(from + k * CHUNK_CODES, CHUNK_CODES, to + k * chunk_stride);
          copy_chunk(from + whole * CHUNK_CODES, rest, to + whole * chunk_stride);
        }
      }
  }

  // totals[PIXELS][PANEL_ROWS] += one tap's exact sums, times their pixels' scales
  template <int PIXELS>
  __attribute__((noinline)) void add_tap(const Lane* panel, const Lane* lanes, const float* scales, float* totals) const {
    Vector left[PIXELS], right[PIXELS];
#pragma GCC unroll 12
    for (int m = 0; m < PIXELS; ++m)
      left[m] = Vector(reinterpret_cast<const Pairs*>(panel)[0]), right[m] = Vector(reinterpret_cast<const Pairs*>(panel)[1]);
    const Lane* const end = panel + tap_lanes;
    panel += PANEL_ROWS;
    do {
      multiply_tile<CHUNK>(panel, lanes, CHUNK, left, right);
      panel += CHUNK * PANEL_ROWS, lanes += slots * CHUNK;
    } while (panel < end);
#pragma GCC unroll 12
    for (int m = 0; m < PIXELS; ++m) {
      Floats* halves = reinterpret_cast<Floats*>(totals + m * PANEL_ROWS);
      const Floats scale = scales[m] - Floats{};
      halves[0] = multiply_add(__builtin_convertvector(Pairs(left[m]), Floats), scale, halves[0]);
      halves[1] = multiply_add(__builtin_convertvector(Pairs(right[m]), Floats), scale, halves[1]);
    }
  }

  // Up to MICRO_ROWS outputs of one row of the patch, for one panel of channels.
  void sum_taps(const Patch& patch, const Lane* panel, int64_t top, int64_t left, int64_t count, float* totals) const {
    for (int64_t frame_tap = 0; frame_tap < frames.taps; ++frame_tap) {
      if (!frames.holds(frames.source(patch.frame, frame_tap))) continue;  // Two thirds, for a causal layer's first frame.
      const Lane* tap = panel + frame_tap * rows.taps * columns.taps * tap_lanes;
      for (int64_t row_tap = 0; row_tap < rows.taps; ++row_tap)
        for (int64_t column_tap = 0; column_tap < columns.taps; ++column_tap, tap += tap_lanes) {
          const int64_t line = frame_tap * patch_rows + top + row_tap * rows.dilation;
          const int64_t column = left + column_tap * columns.dilation, slot = columns.stride == 1 ? column : slot_of(column);
          const Lane* lanes = patch.lanes + (line * chunks * slots + slot) * CHUNK;
          const float* scales = patch.scales + line * slots + slot;
          if (count > 2 * UNIT) add_tap<3 * UNIT>(tap, lanes, scales, totals);
          else if (count > UNIT) add_tap<2 * UNIT>(tap, lanes, scales, totals);
          else add_tap<UNIT>(tap, lanes, scales, totals);
        }
    }
  }

  // A panel is a short piece of each pixel, which the processor does not foresee.
  void prefetch(int64_t first_pixel, int64_t count, int64_t first_channel) const {
    const int64_t size = is_bf16 ? 2 : 4;
    for (int64_t m = 0; m < count; ++m)
      for (int64_t byte = 0; byte < PANEL_ROWS * size; byte += 64) {
        const int64_t offset = ((first_pixel + m * zoom) * out_channels + first_channel) * size + byte;
        __builtin_prefetch(static_cast<char*>(out) + offset);
        if (residual) __builtin_prefetch(static_cast<const char*>(residual) + offset);
      }
  }

  template <class Value>
  void store(const float* totals, int64_t first_pixel, int64_t count, int64_t first_channel) const {
    const float *scales = channel_scales + first_channel, *shifts = bias + first_channel;
    const auto store_pixel = [&](int64_t m, int64_t width) {
      const int64_t place = (first_pixel + m * zoom) * out_channels + first_channel;
      const Value* added = residual ? static_cast<const Value*>(residual) + place : nullptr;
      Value* to = static_cast<Value*>(out) + place;
#pragma omp simd
      for (int64_t n = 0; n < width; ++n) {
        const float value = totals[m * PANEL_ROWS + n] * scales[n] + shifts[n];
        narrow(added ? value + widened(added[n]) : value, to[n]);
      }
    };
    for (int64_t m = 0; m < count; ++m)
      if (first_channel + PANEL_ROWS <= out_channels) store_pixel(m, PANEL_ROWS);
      else store_pixel(m, out_channels - first_channel);
  }

  void convolve(const Patch& patch, const Lane* packed) const {
    for (int64_t part = 0; part < panels * phases; ++part) {
      const int64_t first_channel = part / phases * PANEL_ROWS, down = part % phases / zoom, across = part % zoom;
      for (int64_t row = 0; row < patch.height; ++row)
        for (int64_t column = 0; column < patch.width; column += MICRO_ROWS) {
          alignas(64) float totals[MICRO_ROWS * PANEL_ROWS] = {};
          const int64_t count = std::min(MICRO_ROWS, patch.width - column);
          const int64_t y = ((patch.sample * frames.outputs + patch.frame) * rows.outputs + patch.top + row) * zoom + down;
          const int64_t pixel = (y * columns.outputs + patch.left + column) * zoom + across;
          prefetch(pixel, count, first_channel);
          sum_taps(patch, packed + part * taps * tap_lanes, row * rows.stride + down, column * columns.stride + across, count, totals);
          if (is_bf16) store<uint16_t>(totals, pixel, count, first_channel);
          else store<float>(totals, pixel, count, first_channel);
        }
    }
  }

 public:
  explicit Convolver(const Convolution& convolution) : Convolution(convolution) {}

  // Each output is one thread's sum in a fixed order, so the result does not depend on the number of threads.
  int run(int threads) const {
    const int64_t down = ceil_div(rows.outputs, patch_height), across = ceil_div(columns.outputs, patch_width);
    const int64_t patch_slots = ceil_div(frames.taps * patch_rows * slots, 16) * 16;
    const int64_t per_thread = chunks * CHUNK * std::max(patch_slots, PANEL_ROWS);
    const auto packed = scratch<Lane>(panels * phases * taps * tap_lanes), lanes = scratch<Lane>(threads * per_thread);
    const auto scales = scratch<float>(threads * patch_slots);
    if (!packed || !lanes || !scales) return 1;
#pragma omp parallel num_threads(threads)
    {
      Lane* thread_lanes = lanes.get() + omp_get_thread_num() * per_thread;
#pragma omp for
      for (int64_t part = 0; part < panels * phases * taps; ++part)
        pack_tap(part / (phases * taps) * PANEL_ROWS, part % (phases * taps), thread_lanes, packed.get() + part * tap_lanes);
#pragma omp for schedule(guided)
      for (int64_t task = 0; task < samples * frames.outputs * down * across; ++task) {
        const int64_t picture = task / (down * across), top = task / across % down * patch_height, left = task % across * patch_width;
        const Patch patch{picture / frames.outputs, picture % frames.outputs, top, left,
                          std::min(patch_height, rows.outputs - top), std::min(patch_width, columns.outputs - left),
                          thread_lanes, scales.get() + omp_get_thread_num() * patch_slots};
        fill(patch);
        convolve(patch, packed.get());
      }
    }
    return 0;
  }
};

// Both return 1 if there is no memory for the scratch space.
extern "C" int convolve_int16(const Convolution* convolution, int64_t threads) {
  return Convolver<int32_t>(*convolution).run(threads);
}

#ifdef HAS_VNNI
extern "C" int convolve_vnni(const Convolution* convolution, int64_t threads) {
  return Convolver<uint32_t>(*convolution).run(threads);
}
#endif
