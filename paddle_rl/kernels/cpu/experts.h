// A mixture's products while decoding, and the sums that bring its results back in order.
#pragma once

#include <vector>

#include "layers.h"
#include "skinny.h"

namespace paddle_rl {

// Consecutive groups of rows, each times its own [in, out] matrix. A matrix without rows is not read.
inline void grouped_linear(const float* x, const float* weight, float* y, const Index* counts, Index experts, Index in,
                           Index out) {
  std::vector<Index> starts(experts + 1);
  for (Index expert = 0; expert < experts; ++expert) starts[expert + 1] = starts[expert] + counts[expert];
  parallel_jobs(experts, [&](Index expert) {
    const Matrix matrix(weight + expert * in * out, in, out);
    skinny_linear(x + starts[expert] * in, matrix, {}, y + starts[expert] * out, counts[expert], 1);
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
