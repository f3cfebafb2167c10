// Trellis codes to INT8, as quant_methods/trellis_code.py defines them. The vector path works the levels out from
// their curve, which is several times faster than gathering them from the table.
#include <immintrin.h>

#include <algorithm>
#include <cstring>

#include "trellis.h"

namespace {

constexpr int64_t WORTH_THREADS = 1 << 17;
// Weights in one vector, and bytes that are loaded for them.
constexpr int RUN = 16;

template <int BITS>
struct Decoder {
  static constexpr int RING_BYTES = RING * BITS / 8, RUN_BYTES = RUN * BITS / 8, LEVELS = 1 << LEVEL_BITS<BITS>;

  const Code code;
  // A window spans three bytes. For each weight of a run: where the first is, where the others are, and its shift.
  __m256i first_byte, next_bytes, shifter, curve[4];

  explicit Decoder(const Code& code) : code(code) {
    int16_t first[RUN], next[RUN], power[RUN];
    for (int i = 0; i < RUN; ++i) {
      const int byte = i * BITS / 8;
      first[i] = byte << 8 | 0x80, next[i] = (byte + 2) << 8 | (byte + 1), power[i] = 1 << (8 - i * BITS % 8);
    }
    std::memcpy(&first_byte, first, 32), std::memcpy(&next_bytes, next, 32), std::memcpy(&shifter, power, 32);
    for (int term = 0; term < 4; ++term) curve[term] = _mm256_set1_epi16(256 * code.curve[term]);
  }

  __m256i run_values(__m128i bytes, bool is_plain) const {
    const auto times = [](__m256i a, __m256i b) { return _mm256_mulhrs_epi16(a, b); };
    const __m256i both = _mm256_broadcastsi128_si256(bytes);
    const __m256i windows = _mm256_mulhi_epu16(_mm256_shuffle_epi8(both, first_byte), shifter) |
                            _mm256_mullo_epi16(_mm256_shuffle_epi8(both, next_bytes), shifter);
    if (is_plain) return _mm256_srai_epi16(_mm256_slli_epi16(windows, 16 - BITS), 16 - BITS);
    const __m256i scattered = _mm256_mullo_epi16(windows, _mm256_set1_epi16(code.multiplier << (16 - WINDOW_BITS)));
    const __m256i u = (scattered & _mm256_set1_epi16(-65536 / LEVELS)) | _mm256_set1_epi16(32768 / LEVELS);
    const __m256i u2 = times(u, u), u4 = times(u2, u2), u8 = times(u4, u4), u16 = times(u8, u8), u32 = times(u16, u16);
    const __m256i slope = _mm256_add_epi16(_mm256_add_epi16(curve[0], times(u2, curve[1])),
                                           _mm256_add_epi16(times(u8, curve[2]), times(u32, curve[3])));
    return times(times(u, slope), _mm256_set1_epi16(128));
  }

  void whole_ring(const uint8_t* ring, bool is_plain, int8_t* out) const {
    const auto load = [ring](int byte) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(ring + byte)); };
    uint8_t seam[2 * RUN];  // The ring's end, and then its start.
    std::memcpy(seam, ring + RING_BYTES - RUN, RUN), std::memcpy(seam + RUN, ring, RUN);
#pragma GCC unroll 4
    for (int run = 0; run < RING / RUN; run += 2) {
      __m256i values[2];
      for (int half = 0; half < 2; ++half) {
        const int byte = (run + half) * RUN_BYTES, past = byte + RUN - RING_BYTES;
        values[half] = run_values(past > 0 ? _mm_loadu_si128(reinterpret_cast<__m128i*>(seam + past)) : load(byte), is_plain);
      }
      const __m256i packed = _mm256_permute4x64_epi64(_mm256_packs_epi16(values[0], values[1]), 0b11011000);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + run * RUN), packed);
    }
  }

  void short_ring(const uint8_t* ring, int count, bool is_plain, int8_t* out) const {
    uint8_t symbols[RING + 3];
    for (int i = 0; i < count; ++i)
      symbols[i] = (ring[i * BITS / 8] | ring[(i * BITS + BITS - 1) / 8] << 8) >> i * BITS % 8 & ((1 << BITS) - 1);
    for (int i = 0; i < 3; ++i) symbols[count + i] = symbols[i];
    const int multiplier = is_plain ? 1 << (WINDOW_BITS - BITS) : code.multiplier;
    for (int i = 0; i < count; ++i) {
      const int window = symbols[i] | symbols[i + 1] << BITS | symbols[i + 2] << 2 * BITS | symbols[i + 3] << 3 * BITS;
      out[i] = code.levels[is_plain * LEVELS + level_of<BITS>(window % (1 << WINDOW_BITS), multiplier)];
    }
  }
};

template <int BITS>
void decode_all(const Code& code, const uint8_t* codes, const float* scales, int64_t rows, int64_t columns, int8_t* out,
                int64_t threads) {
  const Decoder<BITS> shared(code);
#pragma omp parallel for num_threads(threads) if (rows * columns > WORTH_THREADS)
  for (int64_t row = 0; row < rows; ++row) {
    const Decoder<BITS> decoder = shared;  // So that the compiler knows that no store changes it.
    const uint8_t* ring = codes + row * ((columns * BITS + 7) / 8);
    const bool is_plain = scales[row] < 0;
    int64_t column = 0;
    for (; column + RING <= columns; column += RING, ring += decoder.RING_BYTES)
      decoder.whole_ring(ring, is_plain, out + row * columns + column);
    if (column < columns) decoder.short_ring(ring, columns - column, is_plain, out + row * columns + column);
  }
}

}  // namespace

extern "C" int trellis_decode(const Code* code, const uint8_t* codes, const float* scales, int64_t rows, int64_t columns,
                              int8_t* out, int64_t threads) {
  constexpr decltype(&decode_all<3>) by_bits[] = {decode_all<3>, decode_all<4>, decode_all<5>, decode_all<6>};
  by_bits[code->bits - 3](*code, codes, scales, rows, columns, out, threads);
  return 0;
}
