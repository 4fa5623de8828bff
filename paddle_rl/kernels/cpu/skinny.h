// A few rows times a weight matrix, as in decoding. BLAS would spend most of its time repacking the weights. Here each
// thread reads one stretch of them once, slab by slab, and fetches the next slab while the arithmetic runs.
//
// A thread adds up a result's terms in one chain, whatever the slabs are, so a row has the same bits in any batch.
#pragma once

#include <utility>

#include "matrix.h"
#include "products.h"

namespace paddle_rl {

constexpr Index kSlabRows = 64;
constexpr Index kRowsAtOnce = 96;
constexpr Index kWidestBand = 3072;  // beyond it, the slabs would leave the second-level cache
constexpr Index kLeastDepth = 512;   // of a thread's part, or adding up the parts would cost more than it gains

// Walks through a band of the weights row by row, fetching it into the second-level cache. That takes more requests at
// a time than the first-level one does, which doubles what two cores can read.
struct Fetcher {
  const char *at, *row_end;
  Index row_bytes, band_bytes, step;

  void advance() {
    __builtin_prefetch(at, 0, 2);
    if (step > 64) __builtin_prefetch(at + 64, 0, 2), __builtin_prefetch(at + 128, 0, 2);
    at += step;
    if (__builtin_expect(at >= row_end, 0)) at += row_bytes - band_bytes, row_end += row_bytes;
  }
};

// Some rows of x times kTileColumns columns of a slab, added to `sums`, which is [rows, kTileColumns].
struct Panel {
  const float* x;
  Index x_row;
  const float* weights;
  Index weight_row, depth;
  float* sums;
  bool is_first;
};

// With kCopy, the weights are also written to `copy`. Their rows often lie a multiple of 4 KB apart, and would evict
// each other from the first-level cache before the next tile reads them.
template <bool kCopy, int kRows = kTileRows>
void multiply_panel(const Panel& p, Index rows, Fetcher& shared_fetcher, float* copy = nullptr) {
  if constexpr (kRows > 1 && !kCopy) {
    if (rows < kRows) return multiply_panel<false, kRows - 1>(p, rows, shared_fetcher);
  }
  Fetcher fetcher = shared_fetcher;  // in registers
  const float *x = p.x, *weights = p.weights;
  const Index x_row = p.x_row, weight_row = p.weight_row;
  Vec sums[kRows * kTileVectors];
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kTileVectors; ++n) sums[n] = p.is_first ? Vec{} : load(p.sums + n * kLanes);
  for (Index k = p.depth; k > 0; --k, ++x, weights += weight_row) {
    fetcher.advance();
    Vec right[kTileVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kTileVectors; ++j) {
      right[j] = in_register(load(weights + j * kLanes));
      if constexpr (kCopy) store(std::exchange(copy, copy + kLanes), right[j]);
    }
#pragma GCC unroll 24
    for (int n = 0; n < kRows * kTileVectors; ++n)
      sums[n] = multiply_add(splat(x[n / kTileVectors * x_row]), right[n % kTileVectors], sums[n]);
  }
  float* to = p.sums;
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kTileVectors; ++n) store(to + n * kLanes, sums[n]);
  shared_fetcher = fetcher;
}

// A rectangle of the weights.
struct Stretch {
  Index first_row, end_row, first_column, end_column;
};

// Rows that lie `step` floats apart.
template <class T>
struct Rows {
  T* first;
  Index step;
  T* operator[](Index row) const { return first + row * step; }
};

// `sums` is [panels, rows, kTileColumns]. The first column of x meets the stretch's first row.
inline void multiply_slabs(Rows<const float> x, Index rows, const Matrix& weight, const Stretch& own, float* sums) {
  const Index tiles = ceil_div(rows, kTileRows), deepest = tiles == 1 ? kSlabRows / 2 : kSlabRows;
  const Index band_bytes = weight.bytes(own.end_column - own.first_column);
  auto fetcher_at = [&](Index row, Index step) {
    const char* start = weight.address(row, own.first_column);
    return Fetcher{start, start + band_bytes, weight.bytes(weight.out), band_bytes, step};
  };
  // Nothing hides the wait for the first slab, so it is thin unless memory sets the pace anyway.
  Index depth = std::min(tiles == 1 ? deepest : 8, own.end_row - own.first_row);
  Fetcher fetcher = fetcher_at(own.first_row, 64);
  for (Index line = depth * band_bytes / 64; line > 0; --line) fetcher.advance();

  alignas(64) float copy[kSlabRows * kTileColumns];
  for (Index k = own.first_row; k < own.end_row;) {
    const Index next_depth = std::min({deepest, 2 * depth, own.end_row - k - depth});
    fetcher = fetcher_at(k + depth, ceil_div(weight.bytes(kTileColumns) * next_depth, tiles * depth));
    for (Index column = own.first_column; column < own.end_column; column += kTileColumns) {
      const Index columns = std::min<Index>(kTileColumns, own.end_column - column);
      auto panel = [&](Index row, const float* weights, Index weight_row) {
        float* own_sums = sums + (column - own.first_column) * rows + row * kTileColumns;
        return Panel{x[row] + k - own.first_row, x.step, weights, weight_row, depth, own_sums, k == own.first_row};
      };
      Index row = 0;
      if (weight.values() && columns == kTileColumns) {
        const Panel in_place = panel(0, weight.values() + k * weight.out + column, weight.out);
        tiles == 1 ? multiply_panel<false>(in_place, rows, fetcher) : multiply_panel<true>(in_place, rows, fetcher, copy);
        row = kTileRows;
      } else {
        if (columns < kTileColumns) std::fill_n(copy, depth * kTileColumns, 0.f);
        weight.unpack(k, depth, column, columns, copy, kTileColumns);
      }
      for (; row < rows; row += kTileRows) multiply_panel<false>(panel(row, copy, kTileColumns), rows - row, fetcher);
    }
    k += std::exchange(depth, next_depth);
  }
}

// What is added to a product, in this order. Either may be null.
struct Addends {
  const float* bias = nullptr;      // [out]
  const float* residual = nullptr;  // [rows, out]

  Vec added_to(Vec total, Index row, Index column, Index out, int n) const {
    if (bias) total += load(bias + column, n);
    return residual ? total + load(residual + row * out + column, n) : total;
  }
};

// Memory that stays with a thread. Fresh memory may last have been another core's, and must then be fetched from there.
template <int kUse>
float* own_memory(Index count) {
  thread_local std::unique_ptr<Scratch<>> memory;
  thread_local Index size = 0;
  if (count > size) memory = std::make_unique<Scratch<>>(size = count);
  return memory ? static_cast<float*>(*memory) : nullptr;
}

// On this thread. The first column of y is the stretch's first.
inline void multiply_stretch(Rows<const float> x, Index rows, const Matrix& weight, Stretch own, Addends addends, Rows<float> y) {
  float* sums = own_memory<0>(kRowsAtOnce * kWidestBand);
  for (Index first = 0; first < rows; first += kRowsAtOnce)
    for (Index column = own.first_column; column < own.end_column; column += kWidestBand) {
      const Index count = std::min(kRowsAtOnce, rows - first), width = std::min(kWidestBand, own.end_column - column);
      multiply_slabs({x[first], x.step}, count, weight, {own.first_row, own.end_row, column, column + width}, sums);
      for (Index row = 0; row < count; ++row)
        each_vector(width, [&](Index i, int n) {
          const Vec total = load(sums + (i / kTileColumns * count + row) * kTileColumns + i % kTileColumns);
          store(y[first + row] + column - own.first_column + i, addends.added_to(total, first + row, column + i, weight.out, n), n);
        });
    }
}

// How threads share a matrix: its rows in parts whose products are added up, and its columns in bands.
struct Division {
  Index in, threads, parts;

  Division(const Matrix& weight, Index most_threads)
      : in(weight.in), threads(in * weight.out < (1 << 16) ? 1 : most_threads),
        parts(in < weight.out ? 1 : std::clamp<Index>(in / kLeastDepth, 1, threads)) {
    while (threads % parts) --parts;
  }

  Index first_row(Index part) const { return part == parts ? in : in * part / parts / kLanes * kLanes; }
};

// `partials` is [parts, rows, out].
inline void add_parts(const float* partials, Index parts, Addends addends, float* y, Index rows, Index out) {
  parallel_rows(rows, parts * out, [&](Index row) {
    each_vector(out, [&](Index i, int n) {
      Vec total = load(partials + row * out + i, n);
      for (Index part = 1; part < parts; ++part) total += load(partials + (part * rows + row) * out + i, n);
      store(y + row * out + i, addends.added_to(total, row, i, out, n), n);
    });
  });
}

// y[rows, out] = x[rows, in] × weight + addends
inline void skinny_linear(const float* x, const Matrix& weight, Addends addends, float* y, Index rows, Index threads) {
  const Division division(weight, threads);
  const Index out = weight.out, parts = division.parts;
  const Index band = ceil_div(ceil_div(out, kTileColumns), division.threads / parts) * kTileColumns;
  Scratch<> partials(parts > 1 ? parts * rows * out : 0);
  parallel_jobs(parts * ceil_div(out, band), [&](Index job) {
    const Index part = job % parts, column = job / parts * band;
    const Stretch own{division.first_row(part), division.first_row(part + 1), column, std::min(out, column + band)};
    float* to = parts > 1 ? partials + part * rows * out : y;
    multiply_stretch({x + own.first_row, weight.in}, rows, weight, own, parts > 1 ? Addends{} : addends, {to + column, out});
  }, threads);
  if (parts > 1) add_parts(partials, parts, addends, y, rows, out);
}

}  // namespace paddle_rl
