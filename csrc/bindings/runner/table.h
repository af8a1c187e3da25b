// A vector or matrix of bookkeeping numbers, with every index checked.
#pragma once

#include "bindings/tensors.h"

namespace lowbit {

// Elements are Narrow or Wide, whichever the tensor holds. A vector is a matrix of one column.
template <class Narrow, class Wide, ScalarType NarrowType, ScalarType WideType>
class Table {
 public:
  Table(const Tensor& tensor, const char* name)
      : name_(name), data_(tensor.data_ptr()), wide_(tensor.scalar_type() == WideType) {
    require(wide_ || tensor.scalar_type() == NarrowType, name, " must be ", NarrowType, " or ",
            WideType);
    require(tensor.dim() == 1 || tensor.dim() == 2, name, " must be a vector or a matrix");
    rows_ = tensor.size(0);
    row_stride_ = tensor.stride(0);
    columns_ = tensor.dim() == 2 ? tensor.size(1) : 1;
    column_stride_ = tensor.dim() == 2 ? tensor.stride(1) : 0;
  }

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  Wide operator()(int64_t row, int64_t column = 0) const {
    const int64_t i = locate(row, column);
    return wide_ ? static_cast<Wide*>(data_)[i] : static_cast<Narrow*>(data_)[i];
  }

  void set(int64_t row, int64_t column, Wide value) const {
    const int64_t i = locate(row, column);
    if (wide_) {
      static_cast<Wide*>(data_)[i] = value;
    } else {
      static_cast<Narrow*>(data_)[i] = Narrow(value);
    }
  }

  void set(int64_t row, Wide value) const { set(row, 0, value); }

 private:
  int64_t locate(int64_t row, int64_t column) const {
    require(0 <= row && row < rows_ && 0 <= column && column < columns_, name_, "[", row, ", ",
            column, "] is outside its shape [", rows_, ", ", columns_, "]");
    return row * row_stride_ + column * column_stride_;
  }

  const char* name_;
  void* data_;
  bool wide_;
  int64_t rows_, columns_, row_stride_, column_stride_;
};

using IntTable = Table<int32_t, int64_t, ScalarType::Int, ScalarType::Long>;
using FloatTable = Table<float, double, ScalarType::Float, ScalarType::Double>;

// Declares `variable` over a tensor argument, which errors then name.
#define LOWBIT_INTS(variable, tensor) const IntTable variable(tensor, #tensor)

}  // namespace lowbit
