// Matrix products and norms. A row's result does not depend on the other rows of the batch.
//
// A packed weight is [blocks][inputs / 2][32 outputs][2 inputs]. In a gated one, a block holds
// 16 gate outputs and then the 16 up outputs that go with them.
#pragma once
#include <array>
#include <cmath>
#include <utility>

#include "pool.h"
#include "simd.h"

enum Output { kBfloat16, kFloat32, kGated };

struct Product {
  const bf16 *x, *weight;
  void* out;
  int64_t inputs, outputs;
  Output output;
};

// Rows [row, row + Rows) times one block. Meanwhile it fetches `lines` cache lines from `ahead`,
// so that the memory bus stays busy while a block is reused for further rows.
template <int Rows>
void multiply_tile(const Product& p, int64_t row, int64_t block, const bf16* ahead, int64_t lines) {
  const int64_t inputs = p.inputs;
  const bf16 *x = p.x + row * inputs, *w = p.weight + block * inputs * 32;
  const int64_t stride = lines * 32 / inputs;
  Floats low[Rows] = {}, high[Rows] = {};
  for (int64_t k = 0; k < inputs; k += 2, w += 64, ahead += 2 * stride) {
    _mm_prefetch(ahead, _MM_HINT_T1);
    _mm_prefetch(ahead + stride, _MM_HINT_T1);
    const __m512bh w_low = load_pairs(w), w_high = load_pairs(w + 32);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const __m512bh pair = splat_pair(x + r * inputs + k);
      low[r] = _mm512_dpbf16_ps(low[r], w_low, pair);
      high[r] = _mm512_dpbf16_ps(high[r], w_high, pair);
    }
  }
  const int64_t column = block * (p.output == kGated ? 16 : 32);
  const __mmask16 low_lanes = first_lanes(p.outputs - column), high_lanes = first_lanes(p.outputs - column - 16);
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    const int64_t at = (row + r) * p.outputs + column;
    if (p.output == kGated) {
      store((bf16*)p.out + at, low[r] / (1.f + exp(-low[r])) * high[r], low_lanes);
    } else if (p.output == kFloat32) {
      store((float*)p.out + at, low[r], low_lanes);
      store((float*)p.out + at + 16, high[r], high_lanes);
    } else {
      store((bf16*)p.out + at, low[r], low_lanes);
      store((bf16*)p.out + at + 16, high[r], high_lanes);
    }
  }
}

constexpr int kTileRows = 8;
constexpr int64_t kRowsInCache = 192;

template <int... Rows>
constexpr auto tile_table(std::integer_sequence<int, Rows...>) {
  return std::array{&multiply_tile<Rows + 1>...};
}

extern "C" void linear(const bf16* x, const bf16* weight, void* out, int64_t rows, int64_t inputs, int64_t outputs,
                       int64_t output) {
  static constexpr auto tile_of = tile_table(std::make_integer_sequence<int, kTileRows>());
  const Product product{x, weight, out, inputs, outputs, Output(output)};
  const int64_t blocks = output == kGated ? (outputs + 15) / 16 : (outputs + 31) / 32;
  for (int64_t base = 0; base < rows; base += kRowsInCache) {
    const int64_t count = std::min(kRowsInCache, rows - base), tiles = (count + kTileRows - 1) / kTileRows;
    pool.run(blocks, [&](int64_t block) {
      const bf16* next = weight + block * inputs * 32 + (tiles == 1 ? 2048 : inputs * 32);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t begin = count * tile / tiles, end = count * (tile + 1) / tiles;
        tile_of[end - begin - 1](product, base + begin, block, next + inputs * 32 * tile / tiles, inputs / tiles);
      }
    });
  }
}

// With a residual, x becomes x + residual first.
extern "C" void norm(bf16* x, const bf16* residual, const bf16* weight, bf16* out, int64_t rows, int64_t width,
                     double eps) {
  constexpr int64_t kRows = 32;
  pool.run((rows + kRows - 1) / kRows, [&](int64_t task) {
    for (int64_t at = task * kRows * width; at < std::min(rows, (task + 1) * kRows) * width; at += width) {
      Floats squares = {};
      for (int64_t i = 0; i < width; i += 16) {
        const __mmask16 lanes = first_lanes(width - i);
        Floats value = load(x + at + i, lanes);
        if (residual) {
          value = widen(narrow(value + load(residual + at + i, lanes)));
          store(x + at + i, value, lanes);
        }
        squares += value * value;
      }
      const float scale = 1 / std::sqrt(_mm512_reduce_add_ps(squares) / width + float(eps));
      for (int64_t i = 0; i < width; i += 16) {
        const __mmask16 lanes = first_lanes(width - i);
        store(out + at + i, load(x + at + i, lanes) * scale * load(weight + i, lanes), lanes);
      }
    }
  });
}
