// A trellis code, as quant_methods/trellis_code.py and docs/format.md describe it.
#pragma once
#include <cstdint>

using std::int64_t;

constexpr int WINDOW_BITS = 11, RING = 128;

struct Code {
  const int8_t* levels;
  int64_t bits, multiplier, curve[4];
};

template <int BITS>
constexpr int LEVEL_BITS = BITS + 4;

template <int BITS>
int level_of(int window, int multiplier) {
  return window * multiplier % (1 << WINDOW_BITS) >> (WINDOW_BITS - LEVEL_BITS<BITS>);
}
