// Passes over rows of logits: the log-probability head's, and the sampler's. portable/ says what each computes.
#pragma once

#include "simd.h"

namespace paddle_rl {

inline float row_maximum(const float* x, Index width) {
  Vec top = splat(-INFINITY);
  each_vector(width, [&](Index i, int n) { top = max(top, load(x + i, n, -INFINITY)); });
  return largest(top);
}

inline void softmax_statistics(const float* logits, const Index* columns, float* result, Index rows, Index width,
                               float scale) {
  parallel_rows(rows, width, [&](Index row) {
    const float* own = logits + row * width;
    const float top = row_maximum(own, width);
    Vec total{}, moment{};
    each_vector(width, [&](Index i, int n) {
      Vec shifted = (load(own + i, n, kLowest) - top) * scale, weight = exp(shifted);
      total += weight;
      moment += weight * shifted;
    });
    result[row] = top * scale;
    result[rows + row] = sum(total);
    result[2 * rows + row] = sum(moment);
    result[3 * rows + row] = 0 <= columns[row] && columns[row] < width ? own[columns[row]] * scale : 0;
  });
}

inline void softmax_gradient(float* logits, const Index* columns, const float* factors, Index rows, Index width,
                             float scale) {
  parallel_rows(rows, width, [&](Index row) {
    float* own = logits + row * width;
    const float normaliser = factors[row], a = factors[rows + row], b = factors[2 * rows + row];
    each_vector(width, [&](Index i, int n) {
      Vec logprob = load(own + i, n) * scale - normaliser;
      store(own + i, exp(logprob) * (a + b * logprob), n);
    });
    if (0 <= columns[row] && columns[row] < width) own[columns[row]] += factors[3 * rows + row];
  });
}

constexpr Index kDrawBlock = 256;

// One row's unnormalised probabilities, padded with zeros to whole blocks.
class Weights {
 public:
  explicit Weights(Index vocabulary)
      : vocabulary_(vocabulary), blocks_(ceil_div(vocabulary, kDrawBlock)), weights_(blocks_ * kDrawBlock) {
    std::fill(weights_ + vocabulary_, weights_ + blocks_ * kDrawBlock, 0.f);
  }

  // Returns NaN if a logit is not finite, and otherwise 0.
  float fill(const float* logits, float top, float scale) {
    float* weights = weights_;
    Vec poison{};
    each_vector(vocabulary_, [&](Index i, int n) {
      Vec x = load(logits + i, n);
      poison += x * 0;
      store(weights + i, exp((x - top) * scale), n);
    });
    return sum(poison);
  }

  double mass() const {
    return total([](Vec w) { return w; });
  }

  void keep_largest(Index count) {
    keep(count, [](Vec) { return splat(1); });
  }

  void keep_share(float share) {
    keep(mass() * share, [](Vec w) { return w; });
  }

  Index race(const float* noise) const {
    Index block = winner(blocks_, [&](Index i) {
      return block_total(i, [](Vec w) { return w; }) * noise[kDrawBlock + i];
    });
    return block * kDrawBlock + winner(kDrawBlock, [&](Index i) { return weights_[block * kDrawBlock + i] * noise[i]; });
  }

 private:
  template <class Term>
  float block_total(Index block, Term term) const {
    Vec total{};
    for (Index i = 0; i < kDrawBlock; i += kLanes) total += term(load(weights_ + block * kDrawBlock + i));
    return sum(total);
  }

  template <class Term>
  double total(Term term) const {
    double total = 0;
    for (Index block = 0; block < blocks_; ++block) total += block_total(block, term);
    return total;
  }

  // Keeps the weights from the highest threshold that leaves `wanted`. Positive floats are ordered as their bits are,
  // so bisection finds it exactly, without a sort.
  template <class Worth>
  void keep(double wanted, Worth worth) {
    int32_t threshold = 0;
    for (int32_t bit = 1 << 29; bit > 0; bit >>= 1) {  // the weights are at most 1, which is below 1 << 30
      const int32_t higher = threshold | bit;
      if (total([&](Vec w) { return (IntVec)w >= higher ? worth(w) : Vec{}; }) >= wanted) threshold = higher;
    }
    for (float* w = weights_; w < weights_ + blocks_ * kDrawBlock; w += kLanes)
      store(w, (IntVec)load(w) >= threshold ? load(w) : Vec{});
  }

  template <class Score>
  static Index winner(Index count, Score score) {
    Index best = 0;
    float highest = 0;
    for (Index i = 0; i < count; ++i)
      if (float own = score(i); own > highest) highest = own, best = i;
    return best;
  }

  Index vocabulary_, blocks_;
  Scratch<> weights_;
};

// Without `noise` the draw is greedy. A `top_k` of 0 keeps all.
inline void draw(const float* logits, const float* shaped, const float* noise, float* result, Index rows,
                 Index vocabulary, float scale, Index top_k, float top_p) {
  parallel_rows(rows, vocabulary, [&](Index row) {
    const float *own = logits + row * vocabulary, *own_shaped = shaped + row * vocabulary;
    const float top = row_maximum(own, vocabulary);
    const float shaped_top = shaped == logits ? top : row_maximum(own_shaped, vocabulary);
    Weights weights(vocabulary);
    const float poison = weights.fill(own, top, scale), normaliser = std::log(weights.mass());
    Index token;
    if (noise) {
      if (shaped != logits) weights.fill(own_shaped, shaped_top, scale);
      if (0 < top_k && top_k < vocabulary) weights.keep_largest(top_k);
      if (top_p < 1) weights.keep_share(top_p);
      token = weights.race(noise + row * (kDrawBlock + ceil_div(vocabulary, kDrawBlock)));
    } else {
      token = std::find(own_shaped, own_shaped + vocabulary - 1, shaped_top) - own_shaped;
    }
    result[2 * row] = token;
    result[2 * row + 1] = (own[token] - top) * scale - normaliser + poison;
  });
}

}  // namespace paddle_rl
