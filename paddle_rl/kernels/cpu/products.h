// Small matrix products, on operands where they lie: those inside attention, the adapters' and a few rows' logits.
#pragma once

#include "simd.h"

namespace paddle_rl {

// The accumulators of one tile fill three quarters of the vector registers.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;
constexpr int kTileVectors = 3;
constexpr int kTileColumns = kTileVectors * kLanes;

// C (+)= A × B, where A(i, k) = a[i × a_row + k × a_depth], and the rows of B and C are contiguous.
struct Product {
  const float* a;
  Index a_row, a_depth;
  const float* b;
  Index b_row;
  float* c;
  Index c_row;
  Index depth;
  bool accumulate;
};

// Memory to fetch during a tile: a cache line at each step of the depth, `step` floats apart.
struct Ahead {
  const float* from;
  Index step = 0;
};

template <int kRows, int kVectors>
inline void multiply_tile(const Product& p, Index row, Index column, Ahead ahead) {
  const float *a = p.a + row * p.a_row, *b = p.b + column;
  float* c = p.c + row * p.c_row + column;
  const Index a_row = p.a_row, a_depth = p.a_depth, b_row = p.b_row, c_row = p.c_row;
  Vec sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) sums[n / kVectors][n % kVectors] = Vec{};
  for (Index k = p.depth; k > 0; --k, a += a_depth, b += b_row, ahead.from += ahead.step) {
    __builtin_prefetch(ahead.from, 0, 2);
    Vec right[kVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) right[j] = in_register(load(b + j * kLanes));
#pragma GCC unroll 24
    for (int n = 0; n < kRows * kVectors; ++n) {
      Vec& sum = sums[n / kVectors][n % kVectors];
      sum = multiply_add(splat(a[n / kVectors * a_row]), right[n % kVectors], sum);
    }
  }
  const bool accumulate = p.accumulate;
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    float* to = c + n / kVectors * c_row + n % kVectors * kLanes;
    store(to, accumulate ? load(to) + sums[n / kVectors][n % kVectors] : sums[n / kVectors][n % kVectors]);
  }
}

template <int kRows = kTileRows>
void multiply_any_tile(const Product& p, Index row, Index rows, Index column, Index vectors, Ahead ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_any_tile<kRows - 1>(p, row, rows, column, vectors, ahead);
  }
  if (vectors == 1) return multiply_tile<kRows, 1>(p, row, column, ahead);
  if (vectors == 2) return multiply_tile<kRows, 2>(p, row, column, ahead);
  multiply_tile<kRows, 3>(p, row, column, ahead);
}

// `ahead(row tile, column)` says what to fetch during each tile.
template <class Fetch>
void multiply(const Product& p, Index rows, Index columns, Fetch ahead) {
  Index column = 0;
  for (Index left = columns / kLanes; left > 0;) {
    Index vectors = left == 4 ? 2 : std::min<Index>(left, kTileVectors);
    for (Index row = 0; row < rows; row += kTileRows)
      multiply_any_tile(p, row, rows - row, column, vectors, ahead(row / kTileRows, column));
    left -= vectors;
    column += vectors * kLanes;
  }
  for (; column < columns; ++column)
    for (Index row = 0; row < rows; ++row) {
      float total = p.accumulate ? p.c[row * p.c_row + column] : 0;
      for (Index k = 0; k < p.depth; ++k) total += p.a[row * p.a_row + k * p.a_depth] * p.b[k * p.b_row + column];
      p.c[row * p.c_row + column] = total;
    }
}

inline void multiply(const Product& p, Index rows, Index columns) {
  multiply(p, rows, columns, [&](Index, Index) { return Ahead{p.b}; });
}

// y[rows, out] = base + x[rows, parts × rank] × (up[rank, out] × mask[parts, 1, out]), in one pass over memory.
inline void add_adapters(const float* base, const float* x, const float* up, const float* mask, float* y, Index rows,
                         Index parts, Index rank, Index out) {
  const Index in = parts * rank;
  Scratch<> memory(in * out);
  float* weight = memory;
  parallel_rows(in, out, [&](Index k) {
    const float *own_up = up + k % rank * out, *own_mask = mask + k / rank * out;
    each_vector(out, [&](Index i, int n) { store(weight + k * out + i, load(own_up + i, n) * load(own_mask + i, n), n); });
  });
  parallel_rows(ceil_div(rows, kTileRows), kTileRows * out, [&](Index tile) {
    const Index first = tile * kTileRows, count = std::min<Index>(kTileRows, rows - first);
    std::copy_n(base + first * out, count * out, y + first * out);
    multiply({x + first * in, in, 1, weight, out, y + first * out, out, in, true}, count, out);
  });
}

// y[rows, out] = x[rows, in] × weight[out, in]ᵀ, computed as its transpose so that the rows of x fill the lanes.
inline void skinny_logits(const float* x, const float* weight, float* y, Index rows, Index in, Index out) {
  constexpr Index kBand = 256, kStrip = 16;
  const Index lanes = whole_vectors(rows);
  Scratch<> turned(in * lanes);
  for (Index k = 0; k < in; ++k)
    for (Index row = 0; row < lanes; ++row) turned[k * lanes + row] = row < rows ? x[row * in + k] : 0;
  parallel_jobs(ceil_div(out, kBand), [&](Index job) {
    Scratch<> strip(kStrip * lanes);
    for (Index first = job * kBand; first < std::min(out, (job + 1) * kBand); first += kStrip) {
      const Index count = std::min(kStrip, out - first);
      const float* own = weight + first * in;
      multiply({own, in, 1, turned, lanes, strip, lanes, in, false}, count, lanes,
               [&](Index tile, Index) { return Ahead{own + (kStrip + tile * kTileRows) * in, kTileRows}; });
      for (Index row = 0; row < rows; ++row)
        for (Index i = 0; i < count; ++i) y[row * out + first + i] = strip[i * lanes + row];
    }
  });
}

}  // namespace paddle_rl
