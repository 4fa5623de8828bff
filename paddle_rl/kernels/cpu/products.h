// Small matrix products. Large ones go to Paddle's BLAS, but with a few rows that spends most of its time repacking
// the weights; here they are read once, in place, and fetched ahead while the arithmetic runs.
#pragma once

#include <utility>

#include "simd.h"

namespace paddle_rl {

// The accumulators of one tile fill three quarters of the vector registers.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;
constexpr int kTileVectors = 3;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kCacheLine = 16;  // in floats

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

// Memory to fetch during a tile: a cache line (three, if `wide`) at each step of the depth, `step` floats apart.
struct Ahead {
  const float* from;
  Index step = 0;
  bool wide = false;
};

// With kCopy, the tile's columns of B are also written to `copy`, one row after another.
template <int kRows, int kVectors, bool kCopy = false>
inline void multiply_tile(const Product& p, Index row, Index column, Ahead ahead, float* copy = nullptr) {
  const float *a = p.a + row * p.a_row, *b = p.b + column;
  float* c = p.c + row * p.c_row + column;
  const Index a_row = p.a_row, a_depth = p.a_depth, b_row = p.b_row, c_row = p.c_row;
  Vec sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) sums[n / kVectors][n % kVectors] = Vec{};
  for (Index k = p.depth; k > 0; --k, a += a_depth, b += b_row, ahead.from += ahead.step) {
    __builtin_prefetch(ahead.from);
    if (__builtin_expect(ahead.wide, 0)) {
      __builtin_prefetch(ahead.from + kCacheLine);
      __builtin_prefetch(ahead.from + 2 * kCacheLine);
    }
    Vec right[kVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) {
      right[j] = in_register(load(b + j * kLanes));
      if constexpr (kCopy) store(std::exchange(copy, copy + kLanes), right[j]);
    }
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

constexpr Index kSlabRows = 64;
inline bool batch_invariant = false;  // the depth of a slab decides how sums round, so it must not follow the rows

// A slab of the weights times up to two tiles of rows, where memory sets the pace. Each tile fetches the next one.
inline void multiply_slab_in_place(const Product& p, Index rows, Index columns) {
  multiply(p, rows, columns, [&](Index tile, Index column) {
    const float* next = column + kTileColumns < columns ? p.b + column + kTileColumns : p.b + p.depth * p.b_row;
    return tile == 0 ? Ahead{next, p.b_row, true} : Ahead{p.a};
  });
}

// With more rows. The weights' rows often lie a multiple of 4 KB apart and evict each other from the first-level
// cache, so the first tile of a column leaves a copy for the others. Meanwhile the next slab is fetched, row by row.
inline void multiply_slab_through_copies(const Product& p, Index rows, Index columns) {
  const Index panels = columns / kTileColumns, done = panels * kTileColumns;
  const Index pieces = std::max<Index>(1, panels * ceil_div(rows, kTileRows) / p.depth);  // of a row, one for each tile
  const Index step = std::min<Index>(kCacheLine, ceil_div(columns, pieces * p.depth));
  const float* next = p.b + p.depth * p.b_row;
  Index piece = 0;
  auto ahead = [&] {
    const Ahead own{next + piece * step * p.depth, step};
    if (++piece == pieces) piece = 0, next += p.b_row;
    return own;
  };
  alignas(64) float copy[kSlabRows * kTileColumns];
  for (Index column = 0; column < done; column += kTileColumns) {
    multiply_tile<kTileRows, kTileVectors, true>(p, 0, column, ahead(), copy);
    const Product copied{p.a, p.a_row, p.a_depth, copy, kTileColumns, p.c + column, p.c_row, p.depth, p.accumulate};
    Index row = kTileRows;
    for (; row + kTileRows <= rows; row += kTileRows) multiply_tile<kTileRows, kTileVectors>(copied, row, 0, ahead());
    if (row < rows) multiply_any_tile(copied, row, rows - row, 0, kTileVectors, ahead());
  }
  multiply({p.a, p.a_row, p.a_depth, p.b + done, p.b_row, p.c + done, p.c_row, p.depth, p.accumulate}, rows, columns - done);
}

// The width of the bands into which `threads` divide the columns.
inline Index band_width(Index out, Index threads) {
  constexpr Index kWidestBand = 768;  // two of its slabs stay in the second-level cache
  const Index bands = threads * ceil_div(out, threads * kWidestBand);
  return ceil_div(ceil_div(out, bands), kTileColumns) * kTileColumns;
}

// Up to `band` columns of y[rows, out] = x[rows, in] × weight[in, out], from `first` on, walking down in slabs.
inline void multiply_band(const float* x, const float* weight, float* y, Index rows, Index in, Index out, Index first,
                          Index band) {
  const Index slab_rows = rows <= 16 && !batch_invariant ? kSlabRows / 2 : kSlabRows;
  const auto multiply_slab = rows <= 2 * kTileRows ? multiply_slab_in_place : multiply_slab_through_copies;
  for (Index k = 0; k < in; k += slab_rows) {
    const Product slab{x + k, in, 1, weight + k * out + first, out, y + first, out, std::min(slab_rows, in - k), k > 0};
    multiply_slab(slab, rows, std::min(band, out - first));
  }
}

inline void skinny_linear(const float* x, const float* weight, float* y, Index rows, Index in, Index out) {
  const Index band = band_width(out, in * out < (1 << 16) ? 1 : omp_get_max_threads());
  parallel_jobs(ceil_div(out, band), [&](Index job) { multiply_band(x, weight, y, rows, in, out, job * band, band); });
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
