// Whole blocks of Llama's kind on a few rows. The weights pass through the caches and leave them cold, so that a return
// to Python between two products costs several times what it otherwise would.
#pragma once

#include <vector>

#include "attention.h"
#include "skinny.h"

namespace paddle_rl {

// A Dense of portable/layers.py.
struct Projection {
  Matrix matrix;
  const float *bias = nullptr, *down = nullptr, *up = nullptr, *mask = nullptr;
  Index parts = 0, rank = 0;

  // `residual` may be null.
  void run(const float* x, const float* residual, float* y, Index rows) const {
    const Index threads = omp_get_max_threads();
    if (!down) return skinny_linear(x, matrix, {bias, residual}, y, rows, threads);
    Scratch<> base(rows * matrix.out), narrow(rows * parts * rank);
    skinny_linear(x, matrix, {bias}, base, rows, threads);
    skinny_linear(x, Matrix(down, matrix.in, parts * rank), {}, narrow, rows, threads);
    add_adapters(base, narrow, up, mask, y, rows, parts, rank, matrix.out);
    if (residual) add(residual, y, y, rows * matrix.out);
  }
};

struct Norm {
  const float* weight;
  float eps;
};

struct BeforeAttention {
  Norm norm;
  Projection qkv;
  Norm of_queries, of_keys;  // without weights, there are none

  void run(const float* hidden, const Rotation& r, float* q, float* k, float* v) const {
    const Index width = qkv.matrix.out;
    Scratch<> normed(r.rows * qkv.matrix.in), projected(r.rows * width);
    rms_norm(hidden, norm.weight, normed, r.rows, qkv.matrix.in, norm.eps);
    qkv.run(normed, nullptr, projected, r.rows);
    parallel_rows(of_queries.weight ? r.rows : 0, width, [&](Index row) {
      for (Index head = 0; head < r.heads + r.kv_heads; ++head) {
        const Norm& own = head < r.heads ? of_queries : of_keys;
        float* vector = projected + row * width + head * r.head_dim;
        rms_norm_row(vector, own.weight, vector, r.head_dim, own.eps);
      }
    });
    r.split(projected, q, k, v);
  }
};

struct FeedForward {
  Norm norm;
  Projection gate_up, down;

  void run(const float* hidden, const float* residual, float* y, Index rows) const {
    const Index width = gate_up.matrix.in, inner = down.matrix.in;
    Scratch<> normed(rows * width);
    rms_norm(hidden, norm.weight, normed, rows, width, norm.eps);
    const Division division(down.matrix, omp_get_max_threads());
    if (division.parts > 1 && division.parts == division.threads && inner % 2 == 0 && !gate_up.down && !down.down)
      return run_in_parts(normed, division, residual, y, rows);
    Scratch<> gated(rows * 2 * inner), activated(rows * inner);
    gate_up.run(normed, nullptr, gated, rows);
    swiglu(gated, activated, rows, inner);
    down.run(activated, residual, y, rows);
  }

  // Each thread takes its inner channels through both products, so the wide activations never pass between cores.
  void run_in_parts(const float* normed, const Division& division, const float* residual, float* y, Index rows) const {
    const Index width = gate_up.matrix.in, inner = down.matrix.in, out = down.matrix.out;
    Scratch<> partials(division.parts * rows * out);
    parallel_jobs(division.parts, [&](Index part) {
      const Index first = division.first_row(part), end = division.first_row(part + 1), count = end - first;
      float* gated = own_memory<1>(kRowsAtOnce * 2 * count);
      for (Index start = 0; start < rows; start += kRowsAtOnce) {
        const Index own_rows = std::min(kRowsAtOnce, rows - start);
        for (Index half : {0, 1})
          multiply_stretch({normed + start * width, width}, own_rows, gate_up.matrix,
                           {0, width, half * inner + first, half * inner + end}, {gate_up.bias}, {gated + half * count, 2 * count});
        for (Index row = 0; row < own_rows; ++row) swiglu_row(gated + row * 2 * count, gated + row * 2 * count, count);
        multiply_stretch({gated, 2 * count}, own_rows, down.matrix, {first, end, 0, out}, {},
                         {partials + (part * rows + start) * out, out});
      }
    });
    add_parts(partials, division.parts, {down.bias, residual}, y, rows, out);
  }
};

struct Block {
  BeforeAttention before;
  Projection output;
  FeedForward feed_forward;
  float *keys, *values;  // of the cache
};

// The rows that attention sees, of which some may equal others and have been computed only once.
struct PagedRows {
  Index count;
  const Index* addresses;          // [count, kv_heads], in the cache
  const Index *places, *distinct;  // as in Repeats, or null if all were computed
};

inline void take_rows(const float* from, const Index* rows, float* to, Index count, Index width) {
  parallel_rows(count, width, [&](Index row) { std::copy_n(from + rows[row] * width, width, to + row * width); });
}

// `hidden` is changed in place.
inline void run_blocks(const std::vector<Block>& blocks, const Rotation& r, const Plan& plan, const PagedRows& all,
                       float* hidden) {
  const Index wide = r.heads * r.head_dim, narrow = r.kv_heads * r.head_dim;
  Scratch<> q(r.rows * wide), k(r.rows * narrow), v(r.rows * narrow), attended(r.rows * wide);
  const Index repeated = all.places ? all.count : 0;
  Scratch<> all_q(repeated * wide), all_k(repeated * narrow), all_v(repeated * narrow), all_attended(repeated * wide);
  for (const Block& block : blocks) {
    block.before.run(hidden, r, q, k, v);
    take_rows(q, all.places, all_q, repeated, wide);
    take_rows(k, all.places, all_k, repeated, narrow);
    take_rows(v, all.places, all_v, repeated, narrow);
    store_vectors(repeated ? all_k : k, all.addresses, block.keys, all.count * r.kv_heads, r.head_dim);
    store_vectors(repeated ? all_v : v, all.addresses, block.values, all.count * r.kv_heads, r.head_dim);
    attention(plan, repeated ? all_q : q, block.keys, block.values, repeated ? all_attended : attended, nullptr);
    if (repeated) take_rows(all_attended, all.distinct, attended, r.rows, wide);
    Scratch<> middle(r.rows * block.output.matrix.out);
    block.output.run(attended, hidden, middle, r.rows);
    block.feed_forward.run(middle, middle, hidden, r.rows);
  }
}

}  // namespace paddle_rl
