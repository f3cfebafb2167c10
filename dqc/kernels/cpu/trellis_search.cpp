// The Viterbi search of quant_methods/trellis.py, which defines its result. Each lane searches one sequence, so a
// level's cost is worked out once a step, and each edge of the trellis then takes one addition and one minimum.
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <new>

#include "trellis.h"

namespace {

constexpr int LANES = 16, TARGET_STEPS = 16;
// This many neighbouring states lead to the same next states, and this many of those are held in registers.
constexpr int TOGETHER = 8;

union alignas(32) Lanes {
  __m256i all;
  uint16_t lane[LANES];
};

template <int BITS>
struct Search {
  static constexpr int SYMBOLS = 1 << BITS, STATES = 1 << (WINDOW_BITS - BITS), REACH = (1 << (16 - BITS)) - 1;
  // A state's successors are evenly spaced among the levels.
  static constexpr int LEVELS = 1 << LEVEL_BITS<BITS>, SPACING = LEVELS / SYMBOLS;

  int16_t values[STATES][SYMBOLS];
  int32_t level_pairs[LEVELS];
  int16_t first_level[STATES], symbol_at[SYMBOLS];

  explicit Search(const Code& code) {
    for (int level = 0; level < LEVELS; ++level) level_pairs[level] = uint16_t(TARGET_STEPS * code.levels[level]) * 0x10001u;
    for (int symbol = 0; symbol < SYMBOLS; ++symbol) symbol_at[level_of<BITS>(symbol * STATES, code.multiplier) / SPACING] = symbol;
    for (int state = 0; state < STATES; ++state) {
      first_level[state] = level_of<BITS>(state, code.multiplier);
      for (int symbol = 0; symbol < SYMBOLS; ++symbol)
        values[state][symbol] = TARGET_STEPS * code.levels[level_of<BITS>(symbol * STATES + state, code.multiplier)];
    }
  }

  static __m256i cost(__m256i targets, __m256i values) {
    const __m256i distance = _mm256_abs_epi16(_mm256_sub_epi16(targets, values));
    const __m256i scaled = _mm256_slli_epi16(_mm256_min_epu16(distance, _mm256_set1_epi16(REACH)), BITS);
    return _mm256_mulhi_epu16(scaled, scaled);
  }

  // From each state's least cost to finish one step later, the same for this step.
  __attribute__((noinline)) void step_back(__m256i targets, const Lanes* later, Lanes* __restrict now) const {
    __m256i costs[2 * LEVELS];  // Twice over, so that stepping through the levels needs no wrapping.
    for (int level = 0; level < LEVELS; ++level)
      costs[level] = costs[level + LEVELS] = cost(targets, _mm256_set1_epi32(level_pairs[level]));
    for (int first = 0; first < STATES; first += TOGETHER)
#pragma GCC unroll 8
      for (int place = 0; place < SYMBOLS; place += TOGETHER) {
        __m256i rest[TOGETHER];
        for (int i = 0; i < TOGETHER; ++i) rest[i] = later[(symbol_at[place + i] * STATES + first) >> BITS].all;
#pragma GCC unroll 1
        for (int state = first; state < first + TOGETHER; ++state) {
          const __m256i* own = costs + first_level[state] + place * SPACING;
          __m256i least = place ? now[state].all : _mm256_set1_epi16(-1);
          for (int i = 0; i < TOGETHER; ++i) least = _mm256_min_epu16(least, _mm256_adds_epu16(rest[i], own[i * SPACING]));
          now[state].all = least;
        }
      }
  }

  int best_window(int state, int16_t target, const Lanes* later, int lane) const {
    int best = INT_MAX;
    for (int first = 0; first < SYMBOLS; first += TOGETHER) {
      const __m128i own = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values[state] + first));
      const Lanes costs = {cost(_mm256_set1_epi16(target), _mm256_zextsi128_si256(own))};
      for (int i = 0; i < TOGETHER; ++i) {
        const int rest = later[(first + i) * STATES / SYMBOLS + (state >> BITS)].lane[lane];
        best = std::min(best, (costs.lane[i] + rest) * SYMBOLS + first + i);
      }
    }
    return best % SYMBOLS * STATES + state;
  }

  void run(const int16_t* targets, const int16_t* seams, int count, int64_t steps, int16_t* windows, Lanes* to_finish) const {
    Lanes* const end = to_finish + steps * STATES;
    for (int state = 0; state < STATES; ++state) end[state].all = _mm256_set1_epi16(seams ? -1 : 0);
    for (int lane = 0; seams && lane < count; ++lane) end[seams[lane]].lane[lane] = 0;
    for (int64_t step = steps - 1; step >= 0; --step) {
      Lanes wanted = {};
      for (int lane = 0; lane < count; ++lane) wanted.lane[lane] = targets[lane * steps + step];
      step_back(wanted.all, to_finish + (step + 1) * STATES, to_finish + step * STATES);
    }

    int state[LANES];
    for (int lane = 0; lane < count; ++lane) {
      const auto is_cheaper = [lane](const Lanes& a, const Lanes& b) { return a.lane[lane] < b.lane[lane]; };
      state[lane] = seams ? seams[lane] : std::min_element(to_finish, to_finish + STATES, is_cheaper) - to_finish;
    }
    for (int64_t step = 0; step < steps; ++step)
      for (int lane = 0; lane < count; ++lane) {
        const int64_t place = lane * steps + step;
        windows[place] = best_window(state[lane], targets[place], to_finish + (step + 1) * STATES, lane);
        state[lane] = windows[place] >> BITS;
      }
  }
};

template <int BITS>
int search_all(const Code& code, const int16_t* targets, const int16_t* seams, int64_t count, int64_t steps,
               int16_t* windows, int64_t threads) {
  const Search<BITS> search(code);
  const int64_t per_thread = (steps + 1) * search.STATES;
  const std::unique_ptr<Lanes[]> memory(new (std::nothrow) Lanes[threads * per_thread]);
  if (!memory) return 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t first = 0; first < count; first += LANES)
    search.run(targets + first * steps, seams ? seams + first : nullptr, std::min<int64_t>(LANES, count - first), steps,
               windows + first * steps, memory.get() + omp_get_thread_num() * per_thread);
  return 0;
}

}  // namespace

// `seams` may be null. Returns 1 if there is no memory for the scratch space.
extern "C" int trellis_search(const Code* code, const int16_t* targets, const int16_t* seams, int64_t count, int64_t steps,
                              int16_t* windows, int64_t threads) {
  constexpr decltype(&search_all<3>) by_bits[] = {search_all<3>, search_all<4>, search_all<5>, search_all<6>};
  return by_bits[code->bits - 3](*code, targets, seams, count, steps, windows, std::clamp<int64_t>(count / LANES, 1, threads));
}
