// Naive versions of the fused operators that Paddle has only for accelerators, written from their documented meaning.
// They refuse what CUDA's refuse, and any option that they do not implement.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/core/kernel_registry.h"

namespace sim {
namespace {

using Context = phi::CPUContext;
using Optional = paddle::optional<phi::DenseTensor>;
using Tensor = phi::DenseTensor;

void require(bool condition, const char* rule) {
  if (!condition) PADDLE_THROW(common::errors::InvalidArgument("A simulated operator needs %s.", rule));
}

float* zeros(const Context& context, Tensor* tensor, const phi::DDim& shape) {
  tensor->Resize(shape);
  float* values = context.Alloc<float>(tensor);
  std::fill_n(values, tensor->numel(), 0.f);
  return values;
}

// For a gradient, which is null if nobody wants it.
float* zeros_or_scratch(const Context& context, Tensor* tensor, Tensor* scratch, const phi::DDim& shape) {
  return zeros(context, tensor ? tensor : scratch, shape);
}

// `size` is a multiple of 8, and the eight separate sums let the compiler use vectors.
float dot(const float* a, const float* b, int64_t size) {
  float sums[8] = {};
  for (int64_t i = 0; i < size; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::accumulate(sums, sums + 8, 0.f);
}

void add_scaled(float* total, float factor, const float* vector, int64_t size) {
  for (int64_t i = 0; i < size; ++i) total[i] += factor * vector[i];
}

// Queries, keys and values as [rows, their heads, size], after any batch axis of length 1.
class Attention {
 public:
  Attention(const Tensor& q, const Tensor& k, const Tensor& v, float scale)
      : heads(from_end(q, 2)), size(from_end(q, 1)), kv_heads_(from_end(k, 2)), scale_(scale),
        q_(q.data<float>()), k_(k.data<float>()), v_(v.data<float>()) {
    require(size % 8 == 0 && size <= 256, "a head size that is a multiple of 8 and at most 256");
    require(k.dims() == v.dims() && from_end(k, 1) == size && heads % kv_heads_ == 0, "keys that fit the queries");
  }

  void forward(int64_t row, const std::vector<int64_t>& keys, float* out) const {
    for (int64_t head = 0; head < heads; ++head) {
      const std::vector<float> shares = softmax(row, head, keys);
      for (size_t i = 0; i < keys.size(); ++i) {
        add_scaled(out + query_at(row, head), shares[i], v_ + key_at(keys[i], head), size);
      }
    }
  }

  void backward(int64_t row, const std::vector<int64_t>& keys, const float* out, const float* d_out, float* d_q,
                float* d_k, float* d_v) const {
    for (int64_t head = 0; head < heads; ++head) {
      const std::vector<float> shares = softmax(row, head, keys);
      const int64_t query = query_at(row, head);
      const float mean = dot(d_out + query, out + query, size);
      for (size_t i = 0; i < keys.size(); ++i) {
        const int64_t key = key_at(keys[i], head);
        const float d_score = shares[i] * (dot(d_out + query, v_ + key, size) - mean) * scale_;
        add_scaled(d_q + query, d_score, k_ + key, size);
        add_scaled(d_k + key, d_score, q_ + query, size);
        add_scaled(d_v + key, shares[i], d_out + query, size);
      }
    }
  }

  const int64_t heads, size;

 private:
  static int64_t from_end(const Tensor& tensor, int axis) { return tensor.dims()[tensor.dims().size() - axis]; }
  int64_t query_at(int64_t row, int64_t head) const { return (row * heads + head) * size; }
  int64_t key_at(int64_t row, int64_t head) const { return (row * kv_heads_ + head / (heads / kv_heads_)) * size; }

  std::vector<float> softmax(int64_t row, int64_t head, const std::vector<int64_t>& keys) const {
    static const bool rounds_scores = has_fault("rounded_scores");
    std::vector<float> shares;
    for (const int64_t key : keys) {
      const float score = dot(q_ + query_at(row, head), k_ + key_at(key, head), size) * scale_;
      shares.push_back(rounds_scores ? float(phi::dtype::bfloat16(score)) : score);
    }
    const float largest = *std::max_element(shares.begin(), shares.end());
    float total = 0;
    for (float& share : shares) total += share = std::exp(share - largest);
    for (float& share : shares) share /= total;
    return shares;
  }

  const int64_t kv_heads_;
  const float scale_;
  const float *q_, *k_, *v_;
};

// Under a causal FlashMask with one index a key, that index is the first row that may no longer see the key.
std::vector<int64_t> visible_keys(const Tensor& indices, int64_t row) {
  const int32_t* first_blind_row = indices.data<int32_t>();
  std::vector<int64_t> keys;
  for (int64_t key = 0; key <= row; ++key) {
    if (row < first_blind_row[key]) keys.push_back(key);
  }
  require(!keys.empty(), "every row to see a key");
  return keys;
}

void flashmask(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
               const Optional& /* seed */, float dropout, bool causal, bool return_softmax, bool /* is_test */,
               const std::string& /* generator */, Tensor* out, Tensor* /* softmax */, Tensor* normalisers,
               Tensor* seed_offset) {
  const int64_t rows = q.dims()[1];
  require(q.dims().size() == 4 && q.dims()[0] == 1 && k.dims()[1] == rows, "one row of as many keys as queries");
  require(indices.dims() == phi::DDim({1, 1, rows, 1}), "indices of shape [1, 1, rows, 1]");
  require(causal && dropout == 0 && !return_softmax, "a causal mask and no dropout");
  const Attention attention(q, k, v, 1 / std::sqrt(float(q.dims()[3])));
  float* result = zeros(context, out, q.dims());
  for (int64_t row = 0; row < rows; ++row) attention.forward(row, visible_keys(indices, row), result);
  zeros(context, normalisers, {1, attention.heads, rows});  // the backward pass is handed these, but computes its own
  context.Alloc<int64_t>(&seed_offset->Resize({2}));
}

void flashmask_grad(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                    const Tensor& out, const Tensor& /* normalisers */, const Tensor& /* seed_offset */,
                    const Tensor& d_out, float /* dropout */, bool /* causal */, Tensor* d_q, Tensor* d_k,
                    Tensor* d_v) {
  const Attention attention(q, k, v, 1 / std::sqrt(float(q.dims()[3])));
  Tensor scratch[3];
  float* by_q = zeros_or_scratch(context, d_q, &scratch[0], q.dims());
  float* by_k = zeros_or_scratch(context, d_k, &scratch[1], k.dims());
  float* by_v = zeros_or_scratch(context, d_v, &scratch[2], v.dims());
  for (int64_t row = 0; row < q.dims()[1]; ++row) {
    attention.backward(row, visible_keys(indices, row), out.data<float>(), d_out.data<float>(), by_q, by_k, by_v);
  }
}

// Sequence i has the rows from starts[i] up to starts[i + 1]. One without queries is passed over.
void flash_attn_unpadded(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Tensor& query_starts, const Tensor& key_starts, const Optional& /* seed */,
                         const Optional& mask, const phi::Scalar& most_queries, const phi::Scalar& most_keys,
                         float scale, float dropout, bool causal, bool return_softmax, bool /* is_test */,
                         const std::string& /* generator */, Tensor* out, Tensor* /* softmax */,
                         Tensor* /* normalisers */, Tensor* /* seed_offset */) {
  const int64_t sequences = query_starts.numel() - 1;
  const int32_t *queries = query_starts.data<int32_t>(), *keys = key_starts.data<int32_t>();
  require(q.dims().size() == 3 && !mask && !causal && dropout == 0 && !return_softmax, "packed rows and no mask");
  require(key_starts.numel() == sequences + 1 && sequences <= 65535, "as many key starts as query starts, to 65,535");
  require(queries[0] == 0 && queries[sequences] == q.dims()[0], "starts that cover the queries");
  require(keys[0] == 0 && keys[sequences] == k.dims()[0], "starts that cover the keys");
  const Attention attention(q, k, v, scale);
  float* result = zeros(context, out, q.dims());
  for (int64_t i = 0; i < sequences; ++i) {
    const int64_t own_queries = queries[i + 1] - queries[i], own_keys = keys[i + 1] - keys[i];
    require(own_queries >= 0 && own_keys >= (own_queries > 0), "starts that rise, and a key for every query");
    require(own_queries <= most_queries.to<int64_t>() && own_keys <= most_keys.to<int64_t>(), "true longest lengths");
    std::vector<int64_t> context_rows(own_keys);
    std::iota(context_rows.begin(), context_rows.end(), keys[i]);
    for (int64_t row = queries[i]; row < queries[i + 1]; ++row) attention.forward(row, context_rows, result);
  }
}

void rms_norm(const Context& context, const Tensor& x, const Tensor& weight, float epsilon, Tensor* y,
              Tensor* inverse_roots) {
  const int64_t width = weight.numel(), rows = x.numel() / width;
  const float *values = x.data<float>(), *weights = weight.data<float>();
  float *result = zeros(context, y, x.dims()), *inverse = zeros(context, inverse_roots, {rows});
  for (int64_t row = 0; row < rows; ++row, values += width, result += width) {
    inverse[row] = 1 / std::sqrt(std::inner_product(values, values + width, values, 0.) / width + epsilon);
    for (int64_t i = 0; i < width; ++i) result[i] = values[i] * inverse[row] * weights[i];
  }
}

void rms_norm_grad(const Context& context, const Tensor& x, const Tensor& weight, const Tensor& inverse_roots,
                   const Tensor& d_y, float /* epsilon */, Tensor* d_x, Tensor* d_weight) {
  require(d_x && d_weight, "both gradients of the norm to be wanted");
  const int64_t width = weight.numel(), rows = x.numel() / width;
  const float *values = x.data<float>(), *weights = weight.data<float>(), *by_y = d_y.data<float>();
  float *by_x = zeros(context, d_x, x.dims()), *by_weight = zeros(context, d_weight, weight.dims());
  for (int64_t row = 0; row < rows; ++row, values += width, by_y += width, by_x += width) {
    const float inverse = inverse_roots.data<float>()[row];
    double along = 0;
    for (int64_t i = 0; i < width; ++i) along += by_y[i] * weights[i] * values[i] * inverse / width;
    for (int64_t i = 0; i < width; ++i) {
      by_x[i] = inverse * (by_y[i] * weights[i] - values[i] * inverse * along);
      by_weight[i] += by_y[i] * values[i] * inverse;
    }
  }
}

// `x` is [1, rows, heads, size], or [rows, 1, heads, size] if it is time-major. The "neox" style pairs adjacent
// channels, and the other one the two halves.
void rotate(const Context& context, const Tensor& x, const Optional& sin, const Optional& cos, bool neox,
            bool time_major, float direction, Tensor* out) {
  if (!out) return;
  const int64_t rows = x.dims()[!time_major], heads = x.dims()[2], size = x.dims()[3];
  const phi::DDim table_shape({1, rows, 1, size});
  require(x.dims()[time_major] == 1 && sin && cos && sin->dims() == table_shape && cos->dims() == table_shape,
          "tables of shape [1, rows, 1, head size]");
  const float* values = x.data<float>();
  float* result = zeros(context, out, x.dims());
  for (int64_t vector = 0; vector < rows * heads; ++vector, values += size, result += size) {
    const float* sines = sin->data<float>() + vector / heads * size;
    const float* cosines = cos->data<float>() + vector / heads * size;
    for (int64_t pair = 0; pair < size / 2; ++pair) {
      const int64_t first = neox ? 2 * pair : pair, second = neox ? first + 1 : first + size / 2;
      result[first] = values[first] * cosines[first] - direction * values[second] * sines[first];
      result[second] = values[second] * cosines[second] + direction * values[first] * sines[second];
    }
  }
}

void rope(const Context& context, const Tensor& q, const Optional& k, const Optional& v, const Optional& sin,
          const Optional& cos, const Optional& positions, bool neox, bool time_major, float /* base */, Tensor* out_q,
          Tensor* out_k, Tensor* /* out_v */) {
  require(!v && !positions, "queries, keys and tables, and nothing else");
  rotate(context, q, sin, cos, neox, time_major, 1, out_q);
  if (k) rotate(context, *k, sin, cos, neox, time_major, 1, out_k);
}

void rope_grad(const Context& context, const Optional& sin, const Optional& cos, const Optional& /* positions */,
               const Tensor& d_out_q, const Optional& d_out_k, const Optional& /* d_out_v */, bool neox,
               bool time_major, float /* base */, Tensor* d_q, Tensor* d_k, Tensor* /* d_v */) {
  rotate(context, d_out_q, sin, cos, neox, time_major, -1, d_q);
  if (d_out_k) rotate(context, *d_out_k, sin, cos, neox, time_major, -1, d_k);
}

// Adds xᵀ × d_y to the gradient that it is given, in place.
void add_weight_gradient(const Context&, const Tensor& x, const Tensor& d_y, const Optional& total,
                         const Optional& /* bias */, bool /* multi_precision */, bool has_bias, Tensor* d_weight,
                         Tensor* /* d_bias */) {
  const int64_t rows = x.dims()[0], height = x.dims()[1], width = d_y.dims()[1];
  require(total && total->dims() == phi::DDim({height, width}) && !has_bias, "a gradient to add to, and no bias");
  *d_weight = *total;
  float* sums = d_weight->data<float>();
  const float *inputs = x.data<float>(), *by_y = d_y.data<float>();
  for (int64_t i = 0; i < height; ++i) {
    for (int64_t row = 0; row < rows; ++row) add_scaled(sums + i * width, inputs[row * height + i], by_y + row * width, width);
  }
}

// (softmax - one-hot label) × the loss's gradient, in bfloat16. A row with the label -100 is ignored.
void cross_entropy_grad(const Context& context, const Tensor& labels, const Tensor& softmax, const Tensor& d_loss,
                        Tensor* d_logits) {
  const int64_t rows = softmax.dims()[0], width = softmax.dims()[1];
  require(labels.numel() == rows && d_loss.numel() == rows, "a label and a gradient for each row");
  require(width % 4 == 0, "rows of whole vectors, without which CUDA's is silently wrong");
  auto* result = context.Alloc<phi::dtype::bfloat16>(d_logits);
  const float* shares = softmax.data<float>();
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t label = labels.data<int64_t>()[row];
    const float factor = label == -100 ? 0 : d_loss.data<float>()[row];
    for (int64_t i = 0; i < width; ++i) *result++ = phi::dtype::bfloat16((*shares++ - (i == label)) * factor);
  }
}

template <auto function>
phi::Kernel as_kernel() {
  using Function = decltype(function);
  using Calls = phi::KernelImpl<Function, function>;
  phi::Kernel kernel(Calls::Compute, reinterpret_cast<void*>(Calls::VariadicCompute));
  const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT32);
  phi::KernelArgsParseFunctor<Function>::Parse(key, kernel.mutable_args_def());
  return kernel;
}

}  // namespace

// The dtypes are those of Paddle 3.3's CUDA kernels.
std::vector<FusedOperator> fused_operators() {
  const auto float16 = phi::DataType::FLOAT16, bfloat16 = phi::DataType::BFLOAT16, float32 = phi::DataType::FLOAT32;
  return {
      {"flashmask_attention", {float16, bfloat16}, as_kernel<flashmask>()},
      {"flashmask_attention_grad", {float16, bfloat16}, as_kernel<flashmask_grad>()},
      {"flash_attn_unpadded", {float16, bfloat16}, as_kernel<flash_attn_unpadded>()},
      {"cross_entropy_with_softmax_bwd_w_downcast", {float32}, as_kernel<cross_entropy_grad>()},
      {"fused_linear_param_grad_add", {float16, bfloat16, float32}, as_kernel<add_weight_gradient>()},
      {"fused_rms_norm_ext", {bfloat16, float32}, as_kernel<rms_norm>()},
      {"fused_rms_norm_ext_grad", {bfloat16, float32}, as_kernel<rms_norm_grad>()},
      {"fused_rotary_position_embedding", {float16, bfloat16, float32}, as_kernel<rope>()},
      {"fused_rotary_position_embedding_grad", {float16, bfloat16, float32}, as_kernel<rope_grad>()},
  };
}

}  // namespace sim
