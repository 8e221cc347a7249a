// Sixteen floats at a time.
#pragma once
#include <immintrin.h>

#include <cstdint>

using bf16 = uint16_t;
using Floats = __m512;

inline Floats splat(float x) { return _mm512_set1_ps(x); }

inline __mmask16 first_lanes(int64_t count) { return count >= 16 ? 0xFFFF : count <= 0 ? 0 : (1 << count) - 1; }

inline Floats widen(__m256i x) { return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16); }

inline __m256i narrow(Floats x) { return (__m256i)_mm512_cvtneps_pbh(x); }

inline Floats load(const bf16* from, __mmask16 lanes = 0xFFFF) { return widen(_mm256_maskz_loadu_epi16(lanes, from)); }

inline void store(bf16* to, Floats x, __mmask16 lanes = 0xFFFF) { _mm256_mask_storeu_epi16(to, lanes, narrow(x)); }

inline void store(float* to, Floats x, __mmask16 lanes = 0xFFFF) { _mm512_mask_storeu_ps(to, lanes, x); }

inline __m512bh load_pairs(const bf16* from) { return (__m512bh)_mm512_loadu_si512(from); }

inline __m512bh splat_pair(const bf16* from) {
  return (__m512bh)_mm512_set1_epi32(*reinterpret_cast<const int32_t*>(from));
}

inline Floats exp(Floats x) {
  x = _mm512_min_ps(_mm512_max_ps(x, splat(-100)), splat(88));
  const Floats n = _mm512_roundscale_ps(x * 1.44269504f, 0);
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return _mm512_scalef_ps(series, n);
}

// For positive x. The mantissa m lies in [0.75, 1.5), where log m = 2 atanh((m - 1) / (m + 1)).
inline Floats log(Floats x) {
  const Floats m = _mm512_getmant_ps(x, _MM_MANT_NORM_p75_1p5, _MM_MANT_SIGN_zero);
  const Floats exponent = _mm512_getexp_ps(x) - _mm512_getexp_ps(m);
  const Floats s = (m - 1.f) / (m + 1.f);
  Floats series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = series * (s * s) + term;
  return exponent * 0.693147181f + series * s;
}
