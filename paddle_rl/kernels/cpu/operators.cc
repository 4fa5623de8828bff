// Registers the CPU kernels as Paddle custom operators, and checks every size that they rely on.
// Gradients are wired up in operators.py. Paddle hands over contiguous tensors, and `data<T>()` checks the type.
#include <numeric>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

#include "blocks.h"
#include "delta_rule.h"
#include "experts.h"
#include "softmax.h"

namespace {

using paddle::Tensor;
using paddle_rl::ceil_div;
using paddle_rl::Index;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<Index>;

Tensor empty(const Shape& shape) { return paddle::experimental::empty(shape, phi::DataType::FLOAT32, phi::CPUPlace()); }

template <class T = float>
const T* in(const Tensor& tensor, const Shape& shape) {
  PD_CHECK(tensor.shape() == shape, "A tensor has shape [", tensor.dims(), "], which does not fit the others.");
  return tensor.numel() ? tensor.data<T>() : nullptr;
}

// Also for updates in place, which stay outside autograd.
float* out(const Tensor& tensor, const Shape& shape) { return const_cast<float*>(in(tensor, shape)); }
float* out(const Tensor& tensor) { return out(tensor, tensor.shape()); }

const Index* indices(const Tensor& tensor, const Shape& shape, Index end) {
  const Index* values = in<Index>(tensor, shape);
  PD_CHECK(std::all_of(values, values + tensor.numel(), [&](Index value) { return 0 <= value && value < end; }),
           "An index points outside its tensor.");
  return values;
}

Index size(const Tensor& tensor, size_t axis) { return tensor.shape().at(axis); }

Tensors RmsNorm(const Tensor& x, const Tensor& weight, float eps) {
  const Index rows = size(x, 0), width = size(x, 1);
  Tensor y = empty({rows, width});
  paddle_rl::rms_norm(in(x, {rows, width}), in(weight, {width}), out(y), rows, width, eps);
  return {y};
}

Tensors RmsNormBackward(const Tensor& x, const Tensor& weight, const Tensor& grad, float eps, bool for_weight) {
  const Index rows = size(x, 0), width = size(x, 1);
  Tensor x_grad = empty({rows, width}), weight_grad = empty({width});
  paddle_rl::rms_norm_backward(in(x, {rows, width}), in(weight, {width}), in(grad, {rows, width}), out(x_grad),
                               for_weight ? out(weight_grad) : nullptr, rows, width, eps);
  return {x_grad, weight_grad};
}

Tensors Swiglu(const Tensor& gate_up) {
  const Index rows = size(gate_up, 0), inner = size(gate_up, 1) / 2;
  Tensor y = empty({rows, inner});
  paddle_rl::swiglu(in(gate_up, {rows, 2 * inner}), out(y), rows, inner);
  return {y};
}

Tensors SwigluBackward(const Tensor& gate_up, const Tensor& grad) {
  const Index rows = size(grad, 0), inner = size(grad, 1);
  Tensor result = empty({rows, 2 * inner});
  paddle_rl::swiglu_backward(in(gate_up, {rows, 2 * inner}), in(grad, {rows, inner}), out(result), rows, inner);
  return {result};
}

paddle_rl::Rotation rotation(const Tensor& cos, const Tensor& sin, Index heads, Index kv_heads, Index head_dim,
                             bool interleaved) {
  const Index rows = size(cos, 0), half = size(cos, 1);
  PD_CHECK(2 * half <= head_dim, "There are more angles than a head has pairs of channels.");
  return {in(cos, {rows, half}), in(sin, {rows, half}), rows, heads, kv_heads, head_dim, half, interleaved};
}

Tensors Rotate(const Tensor& qkv, const Tensor& cos, const Tensor& sin, int heads, int kv_heads, bool interleaved) {
  const auto r = rotation(cos, sin, heads, kv_heads, size(qkv, 1) / (heads + 2 * kv_heads), interleaved);
  const Shape narrow{r.rows, kv_heads, r.head_dim};
  Tensor q = empty({r.rows, heads, r.head_dim}), k = empty(narrow), v = empty(narrow);
  r.split(in(qkv, {r.rows, (heads + 2 * kv_heads) * r.head_dim}), out(q), out(k), out(v));
  return {q, k, v};
}

Tensors RotateBackward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cos, const Tensor& sin,
                       bool interleaved) {
  const auto r = rotation(cos, sin, size(q, 1), size(k, 1), size(q, 2), interleaved);
  const Shape narrow{r.rows, r.kv_heads, r.head_dim};
  Tensor qkv = empty({r.rows, (r.heads + 2 * r.kv_heads) * r.head_dim});
  r.join(in(q, {r.rows, r.heads, r.head_dim}), in(k, narrow), in(v, narrow), out(qkv));
  return {qkv};
}

Tensors AddAdapters(const Tensor& base, const Tensor& narrow, const Tensor& up, const Tensor& mask) {
  const Index rows = size(base, 0), width = size(base, 1), parts = size(mask, 0), rank = size(up, 0);
  Tensor y = empty({rows, width});
  paddle_rl::add_adapters(in(base, {rows, width}), in(narrow, {rows, parts * rank}), in(up, {rank, width}),
                          in(mask, {parts, 1, width}), out(y), rows, parts, rank, width);
  return {y};
}

paddle_rl::Matrix quantized(const Tensor& codes, const Tensor& scales, const Tensor* levels, Index skipped) {
  const Index height = size(codes, 0), width = size(scales, 1);
  PD_CHECK(skipped >= 0 && ceil_div(height + skipped, paddle_rl::kQuantizationBlock) <= size(scales, 0),
           "The matrix has more blocks than scales.");
  const uint8_t* bytes = levels ? in<uint8_t>(codes, {height, ceil_div(width, 2)})
                                : reinterpret_cast<const uint8_t*>(in<int8_t>(codes, {height, width}));
  return {bytes, out(scales), levels ? in(*levels, {16}) : nullptr, skipped, height, width};
}

// `dense` is what Dense.operands lists: the weight or [codes, scales, skipped, [levels]], [bias], [down, up, mask].
paddle_rl::Projection projection(const Tensors& dense, Index depth) {
  const auto type = dense.at(0).dtype();
  const size_t of_matrix = type == phi::DataType::FLOAT32 ? 1 : type == phi::DataType::INT8 ? 3 : 4;
  const size_t count = dense.size(), others = count - of_matrix;
  PD_CHECK(count >= of_matrix && others <= 4 && others != 2, "A projection cannot have ", count, " tensors.");
  PD_CHECK(size(dense[0], 0) == depth, "A weight has shape [", dense[0].dims(), "], which does not fit its input.");
  paddle_rl::Projection p{of_matrix == 1 ? paddle_rl::Matrix(out(dense[0]), depth, size(dense[0], 1))
                                         : quantized(dense[0], dense[1], of_matrix == 4 ? &dense[3] : nullptr,
                                                     *in<Index>(dense[2], {1}))};
  if (others % 3) p.bias = in(dense[of_matrix], {p.matrix.out});
  if (others < 3) return p;
  p.rank = size(dense[count - 2], 0), p.parts = size(dense[count - 1], 0);
  p.down = in(dense[count - 3], {depth, p.parts * p.rank});
  p.up = in(dense[count - 2], {p.rank, p.matrix.out});
  p.mask = in(dense[count - 1], {p.parts, 1, p.matrix.out});
  return p;
}

// `norms` are the block's, and then those of the queries and the keys if there are any.
paddle_rl::BeforeAttention before_attention(const Tensors& norms, const Tensors& qkv, Index width, float eps,
                                            float head_eps, const paddle_rl::Rotation& r) {
  auto of_heads = [&](size_t at) { return paddle_rl::Norm{norms.size() > 1 ? in(norms.at(at), {r.head_dim}) : nullptr, head_eps}; };
  const paddle_rl::BeforeAttention part{{in(norms.at(0), {width}), eps}, projection(qkv, width), of_heads(1), of_heads(2)};
  PD_CHECK(part.qkv.matrix.out == (r.heads + 2 * r.kv_heads) * r.head_dim, "The projection does not fit the heads.");
  return part;
}

paddle_rl::FeedForward feed_forward(const Tensor& norm, const Tensors& gate_up, const Tensors& down, Index width, float eps) {
  const auto widening = projection(gate_up, width);
  const paddle_rl::FeedForward part{{in(norm, {width}), eps}, widening, projection(down, widening.matrix.out / 2)};
  PD_CHECK(widening.matrix.out % 2 == 0 && part.down.matrix.out == width, "The projections do not fit each other.");
  return part;
}

Tensors Project(const Tensor& x, const Tensors& dense, const paddle::optional<Tensor>& residual) {
  const Index rows = size(x, 0), depth = size(x, 1);
  const auto p = projection(dense, depth);
  Tensor y = empty({rows, p.matrix.out});
  p.run(in(x, {rows, depth}), residual ? in(*residual, y.shape()) : nullptr, out(y), rows);
  return {y};
}

Tensors BeforeAttention(const Tensor& hidden, const Tensors& norms, const Tensors& qkv, const Tensor& cos, const Tensor& sin,
                        float eps, float head_eps, int heads, int kv_heads, bool interleaved) {
  const Index width = size(hidden, 1), head_dim = projection(qkv, width).matrix.out / (heads + 2 * kv_heads);
  const auto r = rotation(cos, sin, heads, kv_heads, head_dim, interleaved);
  const Shape narrow{r.rows, kv_heads, head_dim};
  Tensor q = empty({r.rows, heads, head_dim}), k = empty(narrow), v = empty(narrow);
  before_attention(norms, qkv, width, eps, head_eps, r).run(in(hidden, {r.rows, width}), r, out(q), out(k), out(v));
  return {q, k, v};
}

Tensors FeedForward(const Tensor& hidden, const Tensor& norm, const Tensors& gate_up, const Tensors& down,
                    const paddle::optional<Tensor>& residual, float eps) {
  const Index rows = size(hidden, 0), width = size(hidden, 1);
  Tensor y = empty({rows, width});
  feed_forward(norm, gate_up, down, width, eps)
      .run(in(hidden, {rows, width}), residual ? in(*residual, y.shape()) : nullptr, out(y), rows);
  return {y};
}

Tensors SkinnyLogits(const Tensor& x, const Tensor& weight) {
  const Index rows = size(x, 0), depth = size(x, 1), width = size(weight, 0);
  Tensor y = empty({rows, width});
  paddle_rl::skinny_logits(in(x, {rows, depth}), in(weight, {width, depth}), out(y), rows, depth, width);
  return {y};
}

// `table` is a Plan of plans.py laid end to end: six numbers, then tiles, spans and positions.
paddle_rl::Plan read_plan(const Tensor& table, const Shape& queries, const Tensor& keys) {
  const Index* header = in<Index>(table, {table.numel()});
  const Index rows = queries.at(0), heads = queries.at(1), head_dim = queries.at(2), kv_heads = size(keys, 1);
  PD_CHECK(table.numel() >= 6 && table.numel() == 6 + 4 * header[0] + 5 * header[1] + rows && heads % kv_heads == 0 &&
               keys.shape().back() == head_dim,
           "The attention plan was made for other queries.");
  const Index *tiles = header + 6, *spans = tiles + 4 * header[0], *positions = spans + 5 * header[1];
  const paddle_rl::Plan plan{reinterpret_cast<const paddle_rl::Tile*>(tiles), header[0],
                             reinterpret_cast<const paddle_rl::Span*>(spans), positions, header[2], header[3], header[4],
                             header[5] != 0, kv_heads, heads / kv_heads, head_dim};
  const Index stored = keys.numel() / head_dim;
  for (const auto* span = plan.spans; span < plan.spans + header[1]; ++span) {
    const Index last = span->address + (span->keys - 1) * plan.row_step + (kv_heads - 1) * plan.head_step;
    PD_CHECK(span->address >= 0 && last < stored, "The attention plan points outside the keys.");
  }
  return plan;
}

Tensors Attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& table) {
  const Index rows = size(q, 0), heads = size(q, 1);
  Tensor result = empty({rows, heads * size(q, 2)}), normalisers = empty({rows, heads});
  paddle_rl::attention(read_plan(table, q.shape(), k), out(q), out(k), in(v, k.shape()), out(result), out(normalisers));
  return {result, normalisers};
}

Tensors AttentionBackward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& result,
                          const Tensor& normalisers, const Tensor& grad, const Tensor& table) {
  const Index rows = size(q, 0), heads = size(q, 1);
  const Shape flat{rows, heads * size(q, 2)};
  Tensor q_grad = empty(q.shape()), k_grad = empty(k.shape()), v_grad = empty(k.shape());
  const auto plan = read_plan(table, q.shape(), k);
  paddle_rl::AttentionBackward{plan, out(q), out(k), in(v, k.shape()), in(result, flat), in(normalisers, {rows, heads}),
                               in(grad, flat)}
      .run(out(q_grad), out(k_grad), out(v_grad), size(k, 0));
  return {q_grad, k_grad, v_grad};
}

Tensors PagedAttention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& keys, const Tensor& values,
                       const Tensor& addresses, const Tensor& table) {
  const auto plan = read_plan(table, q.shape(), keys);
  const Index rows = size(q, 0), count = rows * plan.kv_heads, stored = keys.numel() / plan.head_dim;
  const Index* places = indices(addresses, {rows, plan.kv_heads}, stored);
  const Shape narrow{rows, plan.kv_heads, plan.head_dim};
  paddle_rl::store_vectors(in(k, narrow), places, out(keys), count, plan.head_dim);
  paddle_rl::store_vectors(in(v, narrow), places, out(values, keys.shape()), count, plan.head_dim);
  Tensor result = empty({rows, size(q, 1) * plan.head_dim});
  paddle_rl::attention(plan, out(q), out(keys), out(values), out(result), nullptr);
  return {result};
}

// `operands`, `counts` and `eps` are those of Blocks in portable/blocks.py. `cache` has each block's keys and values.
Tensors Blocks(const Tensor& hidden, const Tensors& operands, const Tensors& cache, const Tensor& cos, const Tensor& sin,
               const Tensor& addresses, const Tensor& table, const paddle::optional<Tensor>& distinct,
               const paddle::optional<Tensor>& places, const std::vector<int>& counts, const std::vector<float>& eps,
               int heads, bool interleaved) {
  const Index width = size(hidden, 1), count = size(addresses, 0), kv_heads = size(cache.at(0), 1), head_dim = size(cache[0], 3);
  const auto r = rotation(cos, sin, heads, kv_heads, head_dim, interleaved);
  PD_CHECK(places ? bool(distinct) : count == r.rows, "The rows do not fit the attention plan.");
  const paddle_rl::PagedRows all{count, indices(addresses, {count, kv_heads}, cache[0].numel() / head_dim),
                                 places ? indices(*places, {count}, r.rows) : nullptr,
                                 places ? indices(*distinct, {r.rows}, count) : nullptr};
  size_t group = 0, taken = 0;
  auto next = [&] {
    Tensors own;
    for (int left = counts.at(group++); left > 0; --left) own.push_back(operands.at(taken++));
    return own;
  };
  std::vector<paddle_rl::Block> blocks;
  blocks.reserve(cache.size() / 2);
  for (size_t number = 0; number < cache.size() / 2; ++number) {
    const Tensors norms = next(), qkv = next(), output = next(), second_norm = next(), gate_up = next(), down = next();
    blocks.push_back({before_attention(norms, qkv, width, eps.at(3 * number), eps.at(3 * number + 1), r),
                      projection(output, heads * head_dim),
                      feed_forward(second_norm.at(0), gate_up, down, width, eps.at(3 * number + 2)),
                      out(cache[2 * number], cache[0].shape()), out(cache[2 * number + 1], cache[0].shape())});
    PD_CHECK(blocks.back().output.matrix.out == width, "Attention's output does not fit the hidden size.");
  }
  Tensor result = empty({r.rows, width});
  std::copy_n(in(hidden, {r.rows, width}), r.rows * width, out(result));
  paddle_rl::run_blocks(blocks, r, read_plan(table, {count, heads, head_dim}, cache[0]), all, out(result));
  return {result};
}

Tensors SoftmaxStatistics(const Tensor& logits, const Tensor& columns, float scale) {
  const Index rows = size(logits, 0), width = size(logits, 1);
  Tensor result = empty({4, rows});
  paddle_rl::softmax_statistics(in(logits, {rows, width}), in<Index>(columns, {rows}), out(result), rows, width, scale);
  return {result};
}

Tensors SoftmaxGradient(const Tensor& logits, const Tensor& columns, const Tensor& factors, float scale) {
  const Index rows = size(logits, 0), width = size(logits, 1);
  paddle_rl::softmax_gradient(out(logits), in<Index>(columns, {rows}), in(factors, {4, rows}), rows, width, scale);
  return {logits};
}

Tensors Draw(const Tensor& logits, const Tensor& shaped, const paddle::optional<Tensor>& noise, float scale, int top_k,
             float top_p) {
  const Index rows = size(logits, 0), vocabulary = size(logits, 1);
  const Shape noise_shape{rows, paddle_rl::kDrawBlock + ceil_div(vocabulary, paddle_rl::kDrawBlock)};
  Tensor result = empty({rows, 2});
  paddle_rl::draw(in(logits, {rows, vocabulary}), in(shaped, {rows, vocabulary}), noise ? in(*noise, noise_shape) : nullptr,
                  out(result), rows, vocabulary, scale, top_k, top_p);
  return {result};
}

Tensors AdamW(const Tensor& param, const Tensor& grad, const Tensor& moment1, const Tensor& moment2,
              const std::vector<float>& c) {
  const Index count = param.numel();
  PD_CHECK(grad.numel() == count && moment1.numel() == count && moment2.numel() == count && c.size() == 9,
           "A parameter, its gradient and its moments differ in size.");
  paddle_rl::AdamW{c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8]}.update(out(param), out(grad), out(moment1),
                                                                              out(moment2), count);
  return {empty({1})};  // an operator must have an output
}

Tensors SumOfSquares(const Tensor& x) {
  Tensor total = empty({});
  *out(total) = paddle_rl::sum_of_squares(out(x), x.numel());
  return {total};
}

Tensors Dequantize(const Tensor& codes, const Tensor& scales, const paddle::optional<Tensor>& levels, int skipped) {
  const auto matrix = quantized(codes, scales, levels.get_ptr(), skipped);
  Tensor result = empty({matrix.in, matrix.out});
  paddle_rl::dequantize(matrix, out(result));
  return {result};
}

Tensors GroupedLinear(const Tensor& x, const Tensor& weight, const Tensor& groups) {
  const Index rows = size(x, 0), depth = size(x, 1), width = size(weight, 1), experts = size(groups, 0);
  const Index* counts = in<Index>(groups, {experts});
  PD_CHECK(std::all_of(counts, counts + experts, [](Index count) { return count >= 0; }) &&
               std::accumulate(counts, counts + experts, Index{0}) == rows,
           "The groups do not add up to the rows.");
  Tensor y = empty({rows, width});
  paddle_rl::grouped_linear(in(x, {rows, depth}), in(weight, {experts * depth, width}), out(y), counts, experts, depth, width);
  return {y};
}

paddle_rl::Combination combination(const Tensor& results, const Tensor& places, const Tensor* weights) {
  const Index rows = size(places, 0), choices = size(places, 1), count = size(results, 0), width = size(results, 1);
  const Index* own = indices(places, {rows, choices}, count);
  return {in(results, {count, width}), own, weights ? in(*weights, {rows, choices}) : nullptr, rows, choices, width};
}

Tensors Combine(const Tensor& results, const Tensor& places, const paddle::optional<Tensor>& weights) {
  const auto c = combination(results, places, weights.get_ptr());
  Tensor y = empty({c.rows, c.width});
  c.sum(out(y));
  return {y};
}

Tensors CombineBackward(const Tensor& results, const Tensor& places, const Tensor& weights, const Tensor& grad) {
  const auto c = combination(results, places, &weights);
  Tensor results_grad = empty(results.shape()), weights_grad = empty(weights.shape());
  if (size(results, 0) > places.numel()) std::fill_n(out(results_grad), results.numel(), 0.f);  // no row takes some
  c.backward(in(grad, {c.rows, c.width}), out(results_grad), out(weights_grad));
  return {results_grad, weights_grad};
}

Tensors Sigmoid(const Tensor& x) {
  Tensor y = empty(x.shape());
  const float* from = in(x, x.shape());
  float* to = out(y);
  paddle_rl::each_vector(x.numel(), [&](Index i, int n) {
    paddle_rl::store(to + i, paddle_rl::sigmoid(paddle_rl::load(from + i, n)), n);
  });
  return {y};
}

Tensors DeltaRule(const Tensor& table, const Tensor& places, const Tensor& spans, const Tensor& given,
                  const Tensor& strength, const Tensor& step, const Tensor& filters, const Tensor& log_rate,
                  const Tensor& step_bias, const paddle::optional<Tensor>& slots) {
  const Index taps = size(places, 0), rows = size(places, 1), count = size(spans, 0), channels = size(table, 1);
  const Index states = size(given, 0), heads = size(given, 1), key_dim = size(given, 2), value_dim = size(given, 3);
  const paddle_rl::DeltaRule rule{rows, heads, (channels - heads * value_dim) / (2 * key_dim), key_dim, value_dim, taps};
  PD_CHECK(rule.key_heads > 0 && rule.channels() == channels && heads % rule.key_heads == 0, "The heads do not fit the channels.");
  const Index* sources = indices(places, {taps, rows}, size(table, 0));
  const auto* segments = reinterpret_cast<const paddle_rl::Segment*>(in<Index>(spans, {count, 3}));
  for (Index number = 0; number < count; ++number) {
    const auto [start, end, parent] = segments[number];
    PD_CHECK(start == (number ? segments[number - 1].end : 0) && start < end && 0 <= parent && parent < states + number,
             "The segments are out of order.");
  }
  PD_CHECK(count > 0 && segments[count - 1].end == rows, "The segments do not cover the rows.");
  Tensor convolved = empty({rows, channels}), output = empty({rows, heads * value_dim});
  Tensor memories = empty({slots ? 1 : count, heads, key_dim, value_dim});
  rule.convolve(out(table), sources, in(filters, {taps, channels}), out(convolved));
  rule.scan(out(convolved), in(strength, {rows, heads}), in(step, {rows, heads}), in(log_rate, {heads}), in(step_bias, {heads}),
            segments, count, out(given), states, slots ? indices(*slots, {count}, states) : nullptr, out(memories), out(output));
  return {output, memories};
}

}  // namespace

PD_BUILD_OP(rl_rms_norm).Inputs({"x", "weight"}).Outputs({"y"}).Attrs({"eps: float"}).SetKernelFn(PD_KERNEL(RmsNorm));
PD_BUILD_OP(rl_rms_norm_backward)
    .Inputs({"x", "weight", "grad"})
    .Outputs({"x_grad", "weight_grad"})
    .Attrs({"eps: float", "for_weight: bool"})
    .SetKernelFn(PD_KERNEL(RmsNormBackward));
PD_BUILD_OP(rl_swiglu).Inputs({"gate_up"}).Outputs({"y"}).SetKernelFn(PD_KERNEL(Swiglu));
PD_BUILD_OP(rl_swiglu_backward).Inputs({"gate_up", "grad"}).Outputs({"result"}).SetKernelFn(PD_KERNEL(SwigluBackward));
PD_BUILD_OP(rl_rotate)
    .Inputs({"qkv", "cos", "sin"})
    .Outputs({"q", "k", "v"})
    .Attrs({"heads: int", "kv_heads: int", "interleaved: bool"})
    .SetKernelFn(PD_KERNEL(Rotate));
PD_BUILD_OP(rl_rotate_backward)
    .Inputs({"q", "k", "v", "cos", "sin"})
    .Outputs({"qkv"})
    .Attrs({"interleaved: bool"})
    .SetKernelFn(PD_KERNEL(RotateBackward));
PD_BUILD_OP(rl_project)
    .Inputs({"x", paddle::Vec("dense"), paddle::Optional("residual")})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(Project));
PD_BUILD_OP(rl_add_adapters)
    .Inputs({"base", "narrow", "up", "mask"})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(AddAdapters));
PD_BUILD_OP(rl_before_attention)
    .Inputs({"hidden", paddle::Vec("norms"), paddle::Vec("qkv"), "cos", "sin"})
    .Outputs({"q", "k", "v"})
    .Attrs({"eps: float", "head_eps: float", "heads: int", "kv_heads: int", "interleaved: bool"})
    .SetKernelFn(PD_KERNEL(BeforeAttention));
PD_BUILD_OP(rl_feed_forward)
    .Inputs({"hidden", "norm", paddle::Vec("gate_up"), paddle::Vec("down"), paddle::Optional("residual")})
    .Outputs({"result"})
    .Attrs({"eps: float"})
    .SetKernelFn(PD_KERNEL(FeedForward));
PD_BUILD_OP(rl_skinny_logits).Inputs({"x", "weight"}).Outputs({"y"}).SetKernelFn(PD_KERNEL(SkinnyLogits));
PD_BUILD_OP(rl_attention)
    .Inputs({"q", "k", "v", "plan"})
    .Outputs({"result", "normalisers"})
    .SetKernelFn(PD_KERNEL(Attention));
PD_BUILD_OP(rl_attention_backward)
    .Inputs({"q", "k", "v", "result", "normalisers", "grad", "plan"})
    .Outputs({"q_grad", "k_grad", "v_grad"})
    .SetKernelFn(PD_KERNEL(AttentionBackward));
PD_BUILD_OP(rl_paged_attention)
    .Inputs({"q", "k", "v", "keys", "values", "addresses", "plan"})
    .Outputs({"result"})
    .SetKernelFn(PD_KERNEL(PagedAttention));
PD_BUILD_OP(rl_blocks)
    .Inputs({"hidden", paddle::Vec("operands"), paddle::Vec("cache"), "cos", "sin", "addresses", "plan",
             paddle::Optional("distinct"), paddle::Optional("places")})
    .Outputs({"result"})
    .Attrs({"counts: std::vector<int>", "eps: std::vector<float>", "heads: int", "interleaved: bool"})
    .SetKernelFn(PD_KERNEL(Blocks));
PD_BUILD_OP(rl_softmax_statistics)
    .Inputs({"logits", "columns"})
    .Outputs({"result"})
    .Attrs({"scale: float"})
    .SetKernelFn(PD_KERNEL(SoftmaxStatistics));
PD_BUILD_OP(rl_softmax_backward)
    .Inputs({"logits", "columns", "factors"})
    .Outputs({"result"})
    .Attrs({"scale: float"})
    .SetKernelFn(PD_KERNEL(SoftmaxGradient));
PD_BUILD_OP(rl_draw)
    .Inputs({"logits", "shaped", paddle::Optional("noise")})
    .Outputs({"result"})
    .Attrs({"scale: float", "top_k: int", "top_p: float"})
    .SetKernelFn(PD_KERNEL(Draw));
PD_BUILD_OP(rl_adamw)
    .Inputs({"param", "grad", "moment1", "moment2"})
    .Outputs({"unused"})
    .Attrs({"coefficients: std::vector<float>"})
    .SetKernelFn(PD_KERNEL(AdamW));
PD_BUILD_OP(rl_sum_of_squares).Inputs({"x"}).Outputs({"total"}).SetKernelFn(PD_KERNEL(SumOfSquares));
PD_BUILD_OP(rl_dequantize)
    .Inputs({"codes", "scales", paddle::Optional("levels")})
    .Outputs({"matrix"})
    .Attrs({"skipped: int"})
    .SetKernelFn(PD_KERNEL(Dequantize));
PD_BUILD_OP(rl_grouped_linear).Inputs({"x", "weight", "counts"}).Outputs({"y"}).SetKernelFn(PD_KERNEL(GroupedLinear));
PD_BUILD_OP(rl_combine)
    .Inputs({"results", "places", paddle::Optional("weights")})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(Combine));
PD_BUILD_OP(rl_combine_backward)
    .Inputs({"results", "places", "weights", "grad"})
    .Outputs({"results_grad", "weights_grad"})
    .SetKernelFn(PD_KERNEL(CombineBackward));
PD_BUILD_OP(rl_sigmoid).Inputs({"x"}).Outputs({"y"}).SetKernelFn(PD_KERNEL(Sigmoid));
PD_BUILD_OP(rl_delta_rule)
    .Inputs({"table", "places", "segments", "given", "strength", "step", "filters", "log_rate", "step_bias", paddle::Optional("slots")})
    .Outputs({"output", "memories"})
    .SetKernelFn(PD_KERNEL(DeltaRule));
