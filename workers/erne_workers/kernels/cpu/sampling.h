// Seeded noise, as defined in sampling/noise.py, and the drafter's ranking.
#pragma once
#include <cmath>

#include "pool.h"
#include "simd.h"

using Words = uint32_t __attribute__((vector_size(64)));

inline Words mix(Words x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// -log(1 - u), kept exact near 0 by dividing out the rounding of 1 - u.
inline Floats exponential(Floats u) {
  const Floats rest = 1.f - u;
  return _mm512_mask_mov_ps(log(rest) * u / (rest - 1.f), _mm512_cmpeq_ps_mask(rest, splat(1)), u);
}

inline Floats gumbel(Words token_ids, uint64_t key) {
  const Words bits = mix(mix(token_ids ^ uint32_t(key)) + uint32_t(key >> 32)) & 0x7FFFFFFF;
  const Floats u = _mm512_min_ps((_mm512_cvtepi32_ps((__m512i)bits) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
  return -log(exponential(u));
}

extern "C" void noise(const uint64_t* keys, const int64_t* token_ids, float* out, int64_t rows, int64_t width) {
  constexpr int64_t kSpan = 4096;
  const int64_t spans = (width + kSpan - 1) / kSpan;
  pool.run(rows * spans, [&](int64_t task) {
    const int64_t row = task / spans, begin = task % spans * kSpan;
    for (int64_t i = begin; i < std::min(width, begin + kSpan); i += 16) {
      const __mmask16 lanes = first_lanes(width - i);
      const __m256i low = _mm512_cvtepi64_epi32(_mm512_maskz_loadu_epi64(lanes, token_ids + i));
      const __m256i high = _mm512_cvtepi64_epi32(_mm512_maskz_loadu_epi64(lanes >> 8, token_ids + i + 8));
      const Words ids = (Words)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
      store(out + row * width + i, gumbel(ids, keys[row]), lanes);
    }
  });
}

extern "C" void gumbel_max(const float* logits, const int64_t* rows, const float* temperatures, const uint64_t* keys,
                           int64_t* tokens, int64_t draws, int64_t width) {
  pool.run(draws, [&](int64_t draw) {
    const float temperature = temperatures[draw];
    Floats best = splat(-INFINITY);
    Words ids = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i where = {};
    for (int64_t i = 0; i < width; i += 16, ids += 16) {
      const __mmask16 lanes = first_lanes(width - i);
      Floats scores = _mm512_maskz_loadu_ps(lanes, logits + rows[draw] * width + i);
      if (temperature > 0) scores = scores / temperature + gumbel(ids, keys[draw]);
      const __mmask16 better = _mm512_mask_cmplt_ps_mask(lanes, best, scores);
      best = _mm512_mask_mov_ps(best, better, scores);
      where = _mm512_mask_mov_epi32(where, better, (__m512i)ids);
    }
    tokens[draw] = _mm512_mask_reduce_min_epi32(_mm512_cmpeq_ps_mask(best, splat(_mm512_reduce_max_ps(best))), where);
  });
}

extern "C" void top_log_probs(const float* logits, float* values, int64_t* columns, int64_t rows, int64_t width,
                              int64_t k) {
  pool.run(rows, [&](int64_t row) {
    const float* x = logits + row * width;
    float* best = values + row * k;
    int64_t* where = columns + row * k;
    for (int64_t j = 0; j < k; ++j) best[j] = -INFINITY, where[j] = j;
    for (int64_t i = 0; i < width; i += 16) {
      const __mmask16 lanes = first_lanes(width - i);
      unsigned better = _mm512_mask_cmplt_ps_mask(lanes, splat(best[k - 1]), _mm512_maskz_loadu_ps(lanes, x + i));
      for (; better; better &= better - 1) {
        const int64_t column = i + __builtin_ctz(better);
        int64_t j = k - 1;
        if (x[column] <= best[j]) continue;
        for (; j > 0 && best[j - 1] < x[column]; --j) best[j] = best[j - 1], where[j] = where[j - 1];
        best[j] = x[column], where[j] = column;
      }
    }
    const float max = best[0];
    Floats sum = {};
    for (int64_t i = 0; i < width; i += 16) {
      const __mmask16 lanes = first_lanes(width - i);
      sum += _mm512_maskz_mov_ps(lanes, exp(_mm512_maskz_loadu_ps(lanes, x + i) - max));
    }
    const float log_sum = std::log(_mm512_reduce_add_ps(sum));
    for (int64_t j = 0; j < k; ++j) best[j] = best[j] - max - log_sum;
  });
}
