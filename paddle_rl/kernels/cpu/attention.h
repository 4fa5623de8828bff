// Flash attention over a plan of visible spans (see plans.py), for training, prefill and decoding alike.
//
// A tile's queries, with all the heads that share a key head, lie along the vector lanes. Scores are [keys, lanes], so
// the softmax needs no sum across lanes, and keys and values are read where they are, without a transposed copy.
#pragma once

#include <numeric>

#include "layers.h"
#include "products.h"

namespace paddle_rl {

struct Tile {
  Index first_query, end_query, first_span, end_span;
};

struct Span {
  Index address, keys, position, first_query, end_query;
};

struct Plan {
  const Tile* tiles;
  Index tile_count;
  const Span* spans;
  const Index* positions;
  Index row_step, head_step, window;
  bool may_split;  // spans that one row sees may be left to LoneRows, which rounds otherwise
  Index kv_heads, group, head_dim;  // `group` query heads share a key head

  float scale() const { return 1 / std::sqrt(float(head_dim)); }
  Index key_stride() const { return row_step * head_dim; }
};

constexpr Index kChunkKeys = 64;

// Some keys of a span, and the whole vectors of lanes that may see them.
struct Chunk {
  const Span& span;
  Index offset, next_offset;  // in floats: of the first key, and of the next span's
  Index keys, position, first_lane, lanes;
};

// The queries of one tile and one key head.
class Lanes {
 public:
  const Index count, padded;

  Lanes(const Plan& plan, const Tile& tile, Index head)
      : count((tile.end_query - tile.first_query) * plan.group), padded(whole_vectors(count)), plan_(plan),
        tile_(tile), head_(head), rows_(padded), positions_(padded) {
    for (Index lane = 0; lane < padded; ++lane) {
      rows_[lane] = lane < count ? tile.first_query + lane / plan.group : -1;
      positions_[lane] = lane < count ? plan.positions[rows_[lane]] : 0;
    }
  }

  // A lane's place in [rows, heads].
  Index place(Index lane) const { return (rows_[lane] * plan_.kv_heads + head_) * plan_.group + lane % plan_.group; }

  // From [rows, heads, head_dim] to [head_dim, lanes].
  void gather_turned(const float* from, float* to, float factor) const {
    for (Index lane = 0; lane < padded; ++lane) {
      const float* own = lane < count ? from + place(lane) * plan_.head_dim : nullptr;
      for (Index d = 0; d < plan_.head_dim; ++d) to[d * padded + lane] = own ? own[d] * factor : 0;
    }
  }

  // From [rows, heads, head_dim] to [lanes, head_dim].
  void gather(const float* from, float* to) const {
    for (Index lane = 0; lane < count; ++lane)
      std::copy_n(from + place(lane) * plan_.head_dim, plan_.head_dim, to + lane * plan_.head_dim);
    std::fill(to + count * plan_.head_dim, to + padded * plan_.head_dim, 0.f);
  }

  void scatter_turned(const float* from, float* to, Index lane, float factor) const {
    float* own = to + place(lane) * plan_.head_dim;
    for (Index d = 0; d < plan_.head_dim; ++d) own[d] = from[d * padded + lane] * factor;
  }

  template <class Body>
  void each_chunk(Body body) const {
    auto offset = [&](const Span& span) { return (span.address + head_ * plan_.head_step) * plan_.head_dim; };
    for (Index index = tile_.first_span; index < tile_.end_span; ++index) {
      const Span &span = plan_.spans[index], &next = plan_.spans[std::min(index + 1, tile_.end_span - 1)];
      const Index first = (span.first_query - tile_.first_query) * plan_.group / kLanes * kLanes;
      const Index end = whole_vectors((span.end_query - tile_.first_query) * plan_.group);
      for (Index key = 0; key < span.keys; key += kChunkKeys)
        body(Chunk{span, offset(span) + key * plan_.key_stride(), offset(next), std::min(kChunkKeys, span.keys - key),
                   span.position + key, first, end - first});
    }
  }

  // A function of a key's number and its scores for the vector at `lane`, which masks those that may not see it.
  auto mask(const Chunk& chunk, Index lane) const {
    const IntVec row = load(rows_ + lane), none = IntVec{} - 1;
    const IntVec in_span = (row >= int32_t(chunk.span.first_query)) & (row < int32_t(chunk.span.end_query));
    const IntVec newest = in_span ? load(positions_ + lane) - int32_t(chunk.position) : none;
    const IntVec too_old = newest - int32_t(plan_.window);
    return [=](int32_t key, Vec scores) { return (newest >= key) & (too_old < key) ? scores : splat(kLowest); };
  }

 private:
  const Plan& plan_;
  const Tile& tile_;
  Index head_;
  Scratch<int32_t> rows_, positions_;
};

// Attention over the keys that a single row sees, as most are in decoding. The few heads of one row would leave most
// lanes idle, so here the channels lie along them. The state of each lane's softmax is merged with the tile's at the end.
class LoneRows {
 public:
  LoneRows(const Plan& plan, const Tile& tile, const Lanes& lanes, const float* q)
      : plan_(plan), tile_(tile), lanes_(lanes), q_(q), memory_(plan.may_split ? lanes.count * (plan.head_dim + 2) : 0) {
    if (!plan.may_split) return;
    std::fill_n(sums(0), lanes.count * plan.head_dim, 0.f);
    for (Index lane = 0; lane < lanes.count; ++lane) top(lane) = kLowest / 2, total(lane) = 0;
  }

  bool takes(const Chunk& chunk) const {
    return plan_.may_split && chunk.span.end_query - chunk.span.first_query == 1 && 2 * plan_.group <= kLanes;
  }

  void attend(const Chunk& chunk, const float* k, const float* v) {
    const Index dim = plan_.head_dim, stride = plan_.key_stride(), row = chunk.span.first_query;
    const Index newest = plan_.positions[row] - chunk.position;
    const Index first = std::max<Index>(0, newest - plan_.window + 1), keys = std::min(chunk.keys, newest + 1) - first;
    if (keys <= 0) return;
    // The next span is fetched a little at each score. All at once, the arithmetic would wait for it.
    const float *next_keys = k + chunk.next_offset, *next_values = v + chunk.next_offset;
    const Index step = ceil_div(dim, plan_.group);
    k += chunk.offset + first * stride, v += chunk.offset + first * stride;
    const Index first_lane = (row - tile_.first_query) * plan_.group;
    const float scale = plan_.scale();
    for (Index lane = first_lane; lane < first_lane + plan_.group; ++lane) {
      alignas(64) float weights[kChunkKeys];
      const float* query = q_ + lanes_.place(lane) * dim;
      float highest = top(lane);
      for (Index key = 0; key < keys; ++key, next_keys += step, next_values += step) {
        for (Index i = 0; i < step; i += 16) __builtin_prefetch(next_keys + i, 0, 2), __builtin_prefetch(next_values + i, 0, 2);
        weights[key] = dot(query, k + key * stride, dim) * scale;
        highest = std::max(highest, weights[key]);
      }
      const float shrink = exp(splat(top(lane) - highest))[0];
      Vec added{};
      each_vector(keys, [&](Index i, int n) {
        const Vec weight = exp(load(weights + i, n, kLowest) - highest);
        store(weights + i, weight);
        added += weight;
      });
      top(lane) = highest, total(lane) = total(lane) * shrink + sum(added);
      float* own = sums(lane);
      each_vector(dim, [&](Index i, int n) {
        Vec even = load(own + i, n) * shrink, odd{};  // two chains of sums, so that neither waits for itself
        Index key = 0;
        for (; key + 1 < keys; key += 2)
          even += weights[key] * load(v + key * stride + i, n), odd += weights[key + 1] * load(v + (key + 1) * stride + i, n);
        if (key < keys) even += weights[key] * load(v + key * stride + i, n);
        store(own + i, even + odd, n);
      });
    }
  }

  // Into the tile's state, whose sums are [head_dim, lanes].
  void merge(float* tile_sums, float* tops, float* totals) {
    for (Index lane = 0; plan_.may_split && lane < lanes_.count; ++lane) {
      if (total(lane) == 0) continue;
      const float highest = std::max(tops[lane], top(lane));
      const float theirs = exp(splat(tops[lane] - highest))[0], ours = exp(splat(top(lane) - highest))[0];
      tops[lane] = highest, totals[lane] = totals[lane] * theirs + total(lane) * ours;
      for (Index d = 0; d < plan_.head_dim; ++d) {
        float& merged = tile_sums[d * lanes_.padded + lane];
        merged = merged * theirs + sums(lane)[d] * ours;
      }
    }
  }

 private:
  float* sums(Index lane) const { return memory_ + lane * plan_.head_dim; }
  float& top(Index lane) const { return sums(lanes_.count)[2 * lane]; }
  float& total(Index lane) const { return sums(lanes_.count)[2 * lane + 1]; }

  const Plan& plan_;
  const Tile& tile_;
  const Lanes& lanes_;
  const float* q_;
  Scratch<> memory_;
};

// Also writes the log of each softmax's normaliser, [rows, heads], unless `normalisers` is null.
inline void attention(const Plan& plan, const float* q, const float* k, const float* v, float* out, float* normalisers) {
  const Index dim = plan.head_dim, stride = plan.key_stride();
  parallel_jobs(plan.tile_count * plan.kv_heads, [&](Index job) {
    const Tile& tile = plan.tiles[plan.tile_count - 1 - job / plan.kv_heads];  // the long ones first
    const Lanes lanes(plan, tile, job % plan.kv_heads);
    LoneRows lone(plan, tile, lanes, q);
    const Index width = lanes.padded;
    Scratch<> memory((2 * dim + kChunkKeys + 2) * width);
    float *queries = memory, *sums = queries + dim * width, *scores = sums + dim * width;
    float *tops = scores + kChunkKeys * width, *totals = tops + width;
    lanes.gather_turned(q, queries, plan.scale());
    std::fill_n(sums, dim * width, 0.f);
    std::fill_n(tops, width, kLowest / 2);
    std::fill_n(totals, width, 0.f);
    lanes.each_chunk([&](const Chunk& chunk) {
      if (lone.takes(chunk)) return lone.attend(chunk, k, v);
      const Index first = chunk.first_lane;
      multiply({k + chunk.offset, stride, 1, queries + first, width, scores + first, width, dim, false}, chunk.keys,
               chunk.lanes, [&](Index tile, Index) { return Ahead{v + chunk.offset + tile * kTileRows * dim, kTileRows}; });
      for (Index lane = first; lane < first + chunk.lanes; lane += kLanes) {
        const auto masked = lanes.mask(chunk, lane);
        Vec top = load(tops + lane), total{};
        for (Index key = 0; key < chunk.keys; ++key) top = max(top, masked(key, load(scores + key * width + lane)));
        for (Index key = 0; key < chunk.keys; ++key) {
          Vec weight = exp(masked(key, load(scores + key * width + lane)) - top);
          store(scores + key * width + lane, weight);
          total += weight;
        }
        const Vec shrink = exp(load(tops + lane) - top);
        store(tops + lane, top);
        store(totals + lane, load(totals + lane) * shrink + total);
        for (Index d = 0; d < dim; ++d) store(sums + d * width + lane, load(sums + d * width + lane) * shrink);
      }
      multiply({v + chunk.offset, 1, stride, scores + first, width, sums + first, width, chunk.keys, true}, dim, chunk.lanes,
               [&](Index tile, Index) { return Ahead{k + chunk.next_offset + tile * kTileRows * chunk.keys, kTileRows}; });
    });
    lone.merge(sums, tops, totals);
    for (Index lane = 0; lane < lanes.count; ++lane) {
      lanes.scatter_turned(sums, out, lane, 1 / totals[lane]);
      if (normalisers) normalisers[lanes.place(lane)] = tops[lane] + std::log(totals[lane]);
    }
  });
}

struct AttentionBackward {
  const Plan& plan;
  const float *q, *k, *v, *out, *normalisers, *grad;

  // Tiles add to the gradients of the same keys. Each of `parts` sets of tiles therefore has its own copy of those,
  // and the copies are added in order: no locks, and the same bits on every run.
  void run(float* q_grad, float* k_grad, float* v_grad, Index key_rows) const {
    const Index threads = omp_get_max_threads(), width = plan.kv_heads * plan.head_dim, size = key_rows * width;
    const Index parts = std::min(plan.tile_count, threads / std::gcd(threads, plan.kv_heads));
    Scratch<> copies(2 * (parts - 1) * size);
    auto keys_of = [&](Index part) { return part ? copies + 2 * (part - 1) * size : k_grad; };
    auto values_of = [&](Index part) { return part ? keys_of(part) + size : v_grad; };
    parallel_jobs(2 * parts, [&](Index job) { std::fill_n(job % 2 ? keys_of(job / 2) : values_of(job / 2), size, 0.f); });
    parallel_jobs(parts * plan.kv_heads, [&](Index job) {
      const Index part = job / plan.kv_heads;
      for (Index tile = part; tile < plan.tile_count; tile += parts)
        run_tile(Lanes(plan, plan.tiles[tile], job % plan.kv_heads), q_grad, keys_of(part), values_of(part));
    });
    parallel_rows(key_rows, width, [&](Index row) {
      for (Index part = 1; part < parts; ++part)
        each_vector(width, [&](Index offset, int n) {
          const Index i = row * width + offset;
          store(k_grad + i, load(k_grad + i, n) + load(keys_of(part) + i, n), n);
          store(v_grad + i, load(v_grad + i, n) + load(values_of(part) + i, n), n);
        });
    });
  }

  void run_tile(const Lanes& lanes, float* q_grad, float* k_grad, float* v_grad) const {
    const Index dim = plan.head_dim, stride = plan.key_stride(), width = lanes.padded;
    Scratch<> memory((5 * dim + 2 * kChunkKeys + 2) * width);
    float *queries = memory, *grads = queries + dim * width, *sums = grads + dim * width;  // [head_dim, lanes]
    float *query_rows = sums + dim * width, *grad_rows = query_rows + dim * width;         // [lanes, head_dim]
    float *weights = grad_rows + dim * width, *score_grads = weights + kChunkKeys * width;
    float *logs = score_grads + kChunkKeys * width, *means = logs + width;
    const float scale = plan.scale();
    lanes.gather_turned(q, queries, scale);
    lanes.gather_turned(grad, grads, 1);
    lanes.gather(q, query_rows);
    lanes.gather(grad, grad_rows);
    std::fill_n(sums, dim * width, 0.f);
    std::fill_n(logs, 2 * width, 0.f);
    for (Index lane = 0; lane < lanes.count; ++lane) {
      logs[lane] = normalisers[lanes.place(lane)];
      means[lane] = dot(grad_rows + lane * dim, out + lanes.place(lane) * dim, dim);
    }
    lanes.each_chunk([&](const Chunk& chunk) {
      const Index first = chunk.first_lane, keys = chunk.keys, at = chunk.offset;
      multiply({k + at, stride, 1, queries + first, width, weights + first, width, dim, false}, keys, chunk.lanes);
      multiply({v + at, stride, 1, grads + first, width, score_grads + first, width, dim, false}, keys, chunk.lanes);
      for (Index lane = first; lane < first + chunk.lanes; lane += kLanes) {
        const auto masked = lanes.mask(chunk, lane);
        const Vec log = load(logs + lane), mean = load(means + lane);
        for (Index key = 0, i = lane; key < keys; ++key, i += width) {
          Vec weight = exp(masked(key, load(weights + i)) - log);
          store(weights + i, weight);
          store(score_grads + i, weight * (load(score_grads + i) - mean) * scale);
        }
      }
      multiply({weights + first, width, 1, grad_rows + first * dim, dim, v_grad + at, stride, chunk.lanes, true}, keys, dim);
      multiply({score_grads + first, width, 1, query_rows + first * dim, dim, k_grad + at, stride, chunk.lanes, true}, keys, dim);
      multiply({k + at, 1, stride, score_grads + first, width, sums + first, width, keys, true}, dim, chunk.lanes);
    });
    for (Index lane = 0; lane < lanes.count; ++lane) lanes.scatter_turned(sums, q_grad, lane, 1);
  }
};

// Writes [rows, kv_heads, head_dim] into the cache, at one address for each row and head.
inline void store_vectors(const float* from, const Index* addresses, float* cache, Index count, Index head_dim) {
  parallel_rows(count, head_dim, [&](Index i) {
    std::copy_n(from + i * head_dim, head_dim, cache + addresses[i] * head_dim);
  });
}

}  // namespace paddle_rl
