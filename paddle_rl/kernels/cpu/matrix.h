// A weight matrix as it is stored: float32, or quantised as in weights/rounding.py.
#pragma once

#include "simd.h"

namespace paddle_rl {

constexpr Index kQuantizationBlock = 64;  // rows that share a scale

class Matrix {
 public:
  const Index in, out;

  Matrix(const float* values, Index in, Index out) : in(in), out(out), stored_(values), bits_(32) {}

  // With 16 `levels`, each byte holds two codes, the first in its high half. Without, a byte is a signed level.
  // Row r has the scales of row (r + skipped) / kQuantizationBlock.
  Matrix(const uint8_t* codes, const float* scales, const float* levels, Index skipped, Index in, Index out)
      : in(in), out(out), stored_(codes), bits_(levels ? 4 : 8), scales_(scales), skipped_(skipped) {
    for (int byte = 0; levels && byte < 256; ++byte) pairs_[byte][0] = levels[byte >> 4], pairs_[byte][1] = levels[byte & 15];
  }

  // Null if it is quantised.
  const float* values() const { return bits_ == 32 ? static_cast<const float*>(stored_) : nullptr; }
  Index bytes(Index columns) const { return ceil_div(columns * bits_, 8); }
  const char* address(Index row, Index column) const {
    return static_cast<const char*>(stored_) + row * bytes(out) + bytes(column);
  }

  // Writes `rows` × `columns` numbers from (row, column) on, in rows that are `step` floats apart. `column` is even.
  void unpack(Index row, Index rows, Index column, Index columns, float* to, Index step) const {
    for (Index k = 0; k < rows; ++k) read_levels(address(row + k, column), columns, to + k * step);
    for (Index k = 0; scales_ && k < rows; ++k, to += step) {
      const float* scale = scales_ + (row + k + skipped_) / kQuantizationBlock * out + column;
      each_vector(columns, [&](Index i, int n) { store(to + i, load(to + i, n) * load(scale + i, n), n); });
    }
  }

 private:
  void read_levels(const char* from, Index count, float* __restrict to) const {
    if (bits_ == 32) {
      std::memcpy(to, from, 4 * count);
    } else if (bits_ == 8) {
      const auto* levels = reinterpret_cast<const int8_t*>(from);
#pragma omp simd
      for (Index i = 0; i < count; ++i) to[i] = levels[i];
    } else {
      const auto* codes = reinterpret_cast<const uint8_t*>(from);
#pragma GCC unroll 8
      for (Index i = 0; i < count / 2; ++i) std::memcpy(to + 2 * i, pairs_[codes[i]], 8);
      if (count % 2) to[count - 1] = pairs_[codes[count / 2]][0];
    }
  }

  const void* stored_;
  Index bits_;
  const float* scales_ = nullptr;
  Index skipped_ = 0;
  float pairs_[256][2];  // what each byte of 4-bit codes stands for
};

inline void dequantize(const Matrix& matrix, float* result) {
  parallel_rows(matrix.in, matrix.out, [&](Index row) { matrix.unpack(row, 1, 0, matrix.out, result + row * matrix.out, 0); });
}

}  // namespace paddle_rl
