// A mixture's products while decoding, and the sums that bring its results back in order.
#pragma once

#include <vector>

#include "layers.h"
#include "products.h"

namespace paddle_rl {

// A whole matrix on one thread. Its next slab is then one stretch of memory, which is fetched from start to end.
inline void multiply_streaming(const float* x, const float* weight, float* y, Index rows, Index in, Index out) {
  constexpr Index kDepth = kSlabRows / 2;
  const Index tiles = ceil_div(rows, kTileRows), step = ceil_div(kTileColumns, tiles);
  for (Index k = 0; k < in; k += kDepth) {
    const Product slab{x + k, in, 1, weight + k * out, out, y, out, std::min(kDepth, in - k), k > 0};
    const float* next = slab.b + slab.depth * out;
    multiply(slab, rows, out,
             [&](Index tile, Index column) { return Ahead{next + (column + tile * step) * slab.depth, step, tiles == 1}; });
  }
}

// Consecutive groups of rows, each times its own [in, out] matrix. A matrix without rows is not read.
inline void grouped_linear(const float* x, const float* weight, float* y, const Index* counts, Index experts, Index in,
                           Index out) {
  std::vector<Index> starts(experts + 1);
  for (Index expert = 0; expert < experts; ++expert) starts[expert + 1] = starts[expert] + counts[expert];
  const Index band = band_width(out, 1);
  parallel_jobs(experts, [&](Index expert) {
    const Index rows = counts[expert];
    const float *own = x + starts[expert] * in, *matrix = weight + expert * in * out;
    float* result = y + starts[expert] * out;
    if (rows == 0) return;
    if (rows <= 3 * kTileRows && !batch_invariant) return multiply_streaming(own, matrix, result, rows, in, out);
    for (Index first = 0; first < out; first += band) multiply_band(own, matrix, result, rows, in, out, first, band);
  });
}

struct Combination {
  const float* results;  // [·, width]
  const Index* places;   // [rows, choices], all different
  const float* weights;  // the same, or null for ones
  Index rows, choices, width;

  void sum(float* y) const {
    parallel_rows(rows, choices * width, [&](Index row) {
      each_vector(width, [&](Index i, int n) {
        Vec total{};
        for (Index at = row * choices; at < (row + 1) * choices; ++at)
          total = multiply_add(splat(weights ? weights[at] : 1), load(results + places[at] * width + i, n), total);
        store(y + row * width + i, total, n);
      });
    });
  }

  void backward(const float* grad, float* results_grad, float* weights_grad) const {
    parallel_rows(rows * choices, width, [&](Index at) {
      const float* own = grad + at / choices * width;
      const Index start = places[at] * width;
      weights_grad[at] = dot(own, results + start, width);
      each_vector(width, [&](Index i, int n) { store(results_grad + start + i, load(own + i, n) * weights[at], n); });
    });
  }
};

}  // namespace paddle_rl
