// Row-wise parts of a decoder layer, and the optimiser's passes over the weights.
#pragma once

#include "simd.h"

namespace paddle_rl {

inline float dot(const float* a, const float* b, Index width) {
  Vec total{};
  each_vector(width, [&](Index i, int n) { total += load(a + i, n) * load(b + i, n); });
  return sum(total);
}

inline float inverse_rms(const float* x, Index width, float eps) { return 1 / std::sqrt(dot(x, x, width) / width + eps); }

inline void rms_norm_row(const float* x, const float* weight, float* y, Index width, float eps) {
  const float scale = inverse_rms(x, width, eps);
  each_vector(width, [&](Index i, int n) { store(y + i, load(x + i, n) * scale * load(weight + i, n), n); });
}

inline void rms_norm(const float* x, const float* weight, float* y, Index rows, Index width, float eps) {
  parallel_rows(rows, width, [&](Index row) { rms_norm_row(x + row * width, weight, y + row * width, width, eps); });
}

// `weight_grad` may be null. Each job sums its own rows for it, and the jobs' sums are added in order.
inline void rms_norm_backward(const float* x, const float* weight, const float* grad, float* x_grad, float* weight_grad,
                              Index rows, Index width, float eps) {
  const Index step = rows_per_job(width), jobs = ceil_div(rows, step);
  Scratch<> partials(weight_grad ? jobs * width : 0);
  parallel_jobs(jobs, [&](Index job) {
    float* partial = weight_grad ? partials + job * width : nullptr;
    if (partial) std::fill_n(partial, width, 0.f);
    for (Index row = job * step; row < std::min(rows, (job + 1) * step); ++row) {
      const float *own = x + row * width, *own_grad = grad + row * width;
      const float scale = inverse_rms(own, width, eps);
      Vec along{};
      each_vector(width, [&](Index i, int n) {
        Vec product = load(own_grad + i, n) * load(own + i, n) * scale;
        along += product * load(weight + i, n);
        if (partial) store(partial + i, load(partial + i, n) + product, n);
      });
      const float shrink = sum(along) * scale / width;
      each_vector(width, [&](Index i, int n) {
        Vec direct = load(own_grad + i, n) * load(weight + i, n);
        store(x_grad + row * width + i, (direct - load(own + i, n) * shrink) * scale, n);
      });
    }
  });
  if (!weight_grad) return;
  each_vector(width, [&](Index i, int n) {
    Vec total{};
    for (Index job = 0; job < jobs; ++job) total += load(partials + job * width + i, n);
    store(weight_grad + i, total, n);
  });
}

inline Vec sigmoid(Vec x) { return 1 / (1 + exp(x < -50.f ? splat(50) : -x)); }

inline void swiglu_row(const float* gate_up, float* y, Index inner) {
  each_vector(inner, [&](Index i, int n) {
    Vec gate = load(gate_up + i, n);
    store(y + i, gate * sigmoid(gate) * load(gate_up + inner + i, n), n);
  });
}

inline void swiglu(const float* gate_up, float* y, Index rows, Index inner) {
  parallel_rows(rows, 2 * inner, [&](Index row) { swiglu_row(gate_up + row * 2 * inner, y + row * inner, inner); });
}

inline void swiglu_backward(const float* gate_up, const float* grad, float* result, Index rows, Index inner) {
  parallel_rows(rows, 2 * inner, [&](Index row) {
    const Index start = row * 2 * inner;
    each_vector(inner, [&](Index i, int n) {
      Vec gate = load(gate_up + start + i, n), open = sigmoid(gate), scaled = load(grad + row * inner + i, n) * open;
      store(result + start + i, scaled * load(gate_up + start + inner + i, n) * (1 + gate * (1 - open)), n);
      store(result + start + inner + i, scaled * gate, n);
    });
  });
}

struct Rotation {
  const float *cos, *sin;  // [rows, half]. Only a head's first 2 × half channels turn
  Index rows, heads, kv_heads, head_dim, half;
  bool interleaved;

  // One row's heads, turned forwards (direction 1) or back (-1).
  void turn(const float* from, float* to, Index count, Index row, float direction) const {
    const float *c = cos + row * half, *s = sin + row * half;
    for (; count > 0; --count, from += head_dim, to += head_dim) {
      std::copy(from + 2 * half, from + head_dim, to + 2 * half);
      if (interleaved) {
        for (Index i = 0; i < half; ++i) {
          to[2 * i] = from[2 * i] * c[i] - from[2 * i + 1] * s[i] * direction;
          to[2 * i + 1] = from[2 * i + 1] * c[i] + from[2 * i] * s[i] * direction;
        }
        continue;
      }
      each_vector(half, [&](Index i, int n) {
        Vec first = load(from + i, n), second = load(from + half + i, n);
        Vec cosine = load(c + i, n), sine = load(s + i, n) * direction;
        store(to + i, first * cosine - second * sine, n);
        store(to + half + i, second * cosine + first * sine, n);
      });
    }
  }

  void split(const float* qkv, float* q, float* k, float* v) const {
    const Index wide = heads * head_dim, narrow = kv_heads * head_dim;
    parallel_rows(rows, wide + 2 * narrow, [&](Index row) {
      const float* own = qkv + row * (wide + 2 * narrow);
      turn(own, q + row * wide, heads, row, 1);
      turn(own + wide, k + row * narrow, kv_heads, row, 1);
      std::copy_n(own + wide + narrow, narrow, v + row * narrow);
    });
  }

  void join(const float* q, const float* k, const float* v, float* qkv) const {
    const Index wide = heads * head_dim, narrow = kv_heads * head_dim;
    parallel_rows(rows, wide + 2 * narrow, [&](Index row) {
      float* own = qkv + row * (wide + 2 * narrow);
      turn(q + row * wide, own, heads, row, -1);
      turn(k + row * narrow, own + wide, kv_heads, row, -1);
      std::copy_n(v + row * narrow, narrow, own + wide + narrow);
    });
  }
};

constexpr Index kSlice = 1 << 15;  // elements of a flat tensor in one job

inline void add(const float* a, const float* b, float* y, Index size) {
  parallel_jobs(ceil_div(size, kSlice), [&](Index job) {
    const Index first = job * kSlice;
    each_vector(std::min(kSlice, size - first), [&](Index i, int n) {
      store(y + first + i, load(a + first + i, n) + load(b + first + i, n), n);
    });
  });
}

struct AdamW {
  float grad_scale, beta1, one_minus_beta1, beta2, one_minus_beta2, second_correction, eps, decay, step_size;

  void update(float* param, const float* grad, float* moment1, float* moment2, Index size) const {
    parallel_jobs(ceil_div(size, kSlice), [&](Index job) {
      each_vector(std::min(kSlice, size - job * kSlice), [&, *this](Index offset, int n) {
        const Index i = job * kSlice + offset;
        Vec g = load(grad + i, n) * grad_scale;
        Vec m = load(moment1 + i, n) * beta1 + g * one_minus_beta1;
        Vec v = load(moment2 + i, n) * beta2 + g * g * one_minus_beta2;
        store(moment1 + i, m, n);
        store(moment2 + i, v, n);
        store(param + i, load(param + i, n) * decay - m / (sqrt(v) * second_correction + eps) * step_size, n);
      });
    });
  }
};

inline double sum_of_squares(const float* x, Index size) {
  constexpr Index kRun = 8 * kLanes;  // summed in float32 before it joins the float64 total
  const Index jobs = ceil_div(size, kSlice);
  Scratch<double> partials(jobs);
  parallel_jobs(jobs, [&](Index job) {
    double total = 0;
    for (Index i = job * kSlice; i < std::min(size, (job + 1) * kSlice); i += kRun)
      total += dot(x + i, x + i, std::min(kRun, size - i));
    partials[job] = total;
  });
  double total = 0;
  for (Index job = 0; job < jobs; ++job) total += partials[job];
  return total;
}

}  // namespace paddle_rl
