// Vectors as wide as the processor has (through the compiler's vector extension), threads and scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

// Declared here because not every compiler ships omp.h.
extern "C" int omp_get_max_threads();

namespace paddle_rl {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr float kLowest = -1e30f;  // a masked score; unlike -inf, it can be subtracted from itself

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index whole_vectors(Index count) { return ceil_div(count, kLanes) * kLanes; }
inline Vec splat(float x) { return x - Vec{}; }
inline Vec load(const float* from) { return *reinterpret_cast<const Vec*>(from); }
inline IntVec load(const int32_t* from) { return *reinterpret_cast<const IntVec*>(from); }
inline void store(float* to, Vec x) { *reinterpret_cast<Vec*>(to) = x; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

// For a vector that is used several times. Tuning for AMD, g++ would load it again for each use.
inline Vec in_register(Vec x) {
#if defined(__SSE2__)
  asm("" : "+v"(x));
#endif
  return x;
}

// a × b + c, rounded once. Tuning for AMD, g++ would round twice in the smallest tiles only, so that a row's result
// would depend on its place in the batch.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

inline Vec load(const float* from, int count, float fill = 0) {
  if (count == kLanes) return load(from);
  Vec x = splat(fill);
  std::memcpy(&x, from, 4 * count);
  return x;
}

inline void store(float* to, Vec x, int count) {
  if (count == kLanes) return store(to, x);
  std::memcpy(to, &x, 4 * count);
}

// Calls body(offset, count) for each vector of a row; only the last may be short.
template <class Body>
inline __attribute__((always_inline)) void each_vector(Index width, Body body) {
  Index offset = 0;
  for (; offset + kLanes <= width; offset += kLanes) body(offset, kLanes);
  if (offset < width) body(offset, int(width - offset));
}

// Folds the upper half of the lanes onto the lower until one is left.
template <class Combine>
inline float across_lanes(Vec x, Combine combine) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  for (int half = kLanes / 8; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) parts[i] = combine(parts[i], parts[i + half]);
  return combine(combine(parts[0][0], parts[0][2]), combine(parts[0][1], parts[0][3]));
}

inline float sum(Vec x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(x);  // the same sums, which g++ would otherwise pass through memory
#else
  return across_lanes(x, [](auto a, auto b) { return a + b; });
#endif
}

inline float largest(Vec x) { return across_lanes(x, [](auto a, auto b) { return a > b ? a : b; }); }

inline Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

// For x up to 80; NaN stays NaN. Below -50 it is 0, which keeps slow denormal numbers out of the products that follow.
inline Vec exp(Vec x) {
  constexpr float kRounder = 12582912.f;  // 1.5 × 2^23: adding it leaves the nearest integer in the low bits
  Vec shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  Vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  Vec series = splat(1.f / 5040);
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -50.f ? Vec{} : series * power;
}

class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// Calls body(job) once for each job. Jobs write to separate memory, so which thread takes one cannot change a result.
// `threads` is all of them or, inside another job, 1.
template <class Body>
void parallel_jobs(Index jobs, Body body, Index threads = omp_get_max_threads()) {
  std::atomic<Index> next{0};
  auto work = [&] {
    [[maybe_unused]] FlushDenormals flush;
    for (Index job; (job = next.fetch_add(1, std::memory_order_relaxed)) < jobs;) body(job);
  };
  if (jobs <= 1 || threads == 1) return work();
#pragma omp parallel
  work();
}

inline Index rows_per_job(Index width) { return ceil_div(1 << 15, std::max<Index>(width, 1)); }

template <class Body>
void parallel_rows(Index rows, Index width, Body body) {
  Index step = rows_per_job(width);
  parallel_jobs(ceil_div(rows, step), [&](Index job) {
    for (Index row = job * step; row < std::min(rows, (job + 1) * step); ++row) body(row);
  });
}

// Uninitialised memory that starts on a cache line.
template <class T = float>
class Scratch {
 public:
  explicit Scratch(Index count) : memory_(new T[count + 64 / sizeof(T)]) {}
  operator T*() const { return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_.get()) + 63) / 64 * 64); }

 private:
  std::unique_ptr<T[]> memory_;
};

}  // namespace paddle_rl
