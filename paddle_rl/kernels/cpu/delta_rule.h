// The gated delta rule token by token. portable/delta_rule.py has the formula and the meaning of the tensors.
#pragma once

#include "layers.h"

namespace paddle_rl {

struct Segment {
  Index start, end, parent;
};

struct DeltaRule {
  Index rows, heads, key_heads, key_dim, value_dim, taps;

  Index channels() const { return 2 * key_heads * key_dim + heads * value_dim; }

  // Queries and keys of unit length, and values: [rows, channels].
  void convolve(const float* table, const Index* places, const float* filters, float* result) const {
    const Index width = channels();
    parallel_rows(rows, taps * width, [&](Index row) {
      float* own = result + row * width;
      each_vector(width, [&](Index i, int n) {
        Vec total{};
        for (Index tap = 0; tap < taps; ++tap)
          total = multiply_add(load(table + places[tap * rows + row] * width + i, n), load(filters + tap * width + i, n), total);
        store(own + i, total * sigmoid(total), n);
      });
      for (float* head = own; head < own + 2 * key_heads * key_dim; head += key_dim) {
        const float scale = 1 / std::sqrt(dot(head, head, key_dim) + 1e-6f);
        each_vector(key_dim, [&](Index i, int n) { store(head + i, load(head + i, n) * scale, n); });
      }
    });
  }

  // One head's step from the memory `from` to the memory `to`, which may be the same. Its columns are independent.
  void advance(const float* query, const float* key, const float* value, float beta, float decay, const float* from,
               float* to, float* output) const {
    const float scale = 1 / std::sqrt(float(key_dim));
    each_vector(value_dim, [&](Index i, int n) {
      Vec recalled{}, read{};
      for (Index k = 0; k < key_dim; ++k) recalled = multiply_add(splat(key[k]), load(from + k * value_dim + i, n), recalled);
      const Vec written = (load(value + i, n) - recalled * decay) * beta;
      for (Index k = 0; k < key_dim; ++k) {
        const Vec cell = multiply_add(splat(key[k]), written, load(from + k * value_dim + i, n) * decay);
        store(to + k * value_dim + i, cell, n);
        read = multiply_add(splat(query[k]), cell, read);
      }
      store(output + i, read * scale, n);
    });
  }

  // `memories` gets the one after each segment. A parent below `given_count` is in `given`.
  // With `slots`, each segment instead moves its own memory in `given` on, in place.
  void scan(const float* convolved, const float* strength, const float* step, const float* log_rate, const float* step_bias,
            const Segment* segments, Index count, float* given, Index given_count, const Index* slots,
            float* memories, float* output) const {
    const Index cells = key_dim * value_dim, keys_width = key_heads * key_dim;
    parallel_jobs(heads, [&](Index head) {
      const float rate = std::exp(log_rate[head]);
      for (Index number = 0; number < count; ++number) {
        const auto [start, end, parent] = segments[number];
        const float* from = parent < given_count ? given + (parent * heads + head) * cells
                                                 : memories + ((parent - given_count) * heads + head) * cells;
        float* to = slots ? given + (slots[number] * heads + head) * cells : memories + (number * heads + head) * cells;
        if (slots) from = to;
        for (Index i = 0; i < cells; i += 16) __builtin_prefetch(from + i, 0, 2);  // `advance` goes down the columns
        for (Index row = start; row < end; ++row, from = to) {
          const Index at = row * heads + head;
          const float* own = convolved + row * channels();
          const float* query = own + head / (heads / key_heads) * key_dim;
          const float time = step[at] + step_bias[head], softplus = time > 20 ? time : std::log1p(std::exp(time));
          advance(query, query + keys_width, own + 2 * keys_width + head * value_dim, 1 / (1 + std::exp(-strength[at])),
                  std::exp(-rate * softplus), from, to, output + at * value_dim);
        }
      }
    });
  }
};

}  // namespace paddle_rl
