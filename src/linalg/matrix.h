// Matrices in memory, and the threads that may share the work on them. Elements are float or double.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

namespace spotweld::linalg {

// A view, whose strides count elements. A vector is a matrix of one column.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 1;
  int64_t column_stride = 0;

  T& operator()(int64_t i, int64_t j = 0) const { return data[i * row_stride + j * column_stride]; }
  bool empty() const { return rows == 0 || columns == 0; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix block(int64_t i, int64_t j, int64_t height, int64_t width) const {
    return {height > 0 && width > 0 ? &(*this)(i, j) : data, height, width, row_stride, column_stride};
  }
  Matrix from(int64_t i, int64_t j) const { return block(i, j, rows - i, columns - j); }
  Matrix row_range(int64_t i, int64_t count) const { return block(i, 0, std::min(count, rows - i), columns); }
  Matrix column_range(int64_t j, int64_t count) const { return block(0, j, rows, std::min(count, columns - j)); }
  Matrix column(int64_t j) const { return block(0, j, rows, 1); }
  // With the rows, and the columns, in the opposite order.
  Matrix reversed() const {
    return {empty() ? data : &(*this)(rows - 1, columns - 1), rows, columns, -row_stride, -column_stride};
  }
};

// A column-major matrix of zeros, with memory of its own.
template <class T>
class Zeros : public Matrix<T> {
 public:
  Zeros(int64_t height, int64_t width) : Matrix<T>{small_, height, width, 1, height} {
    // Columns that are a multiple of a page apart would share a set of the cache.
    if (height % 128 == 0) this->column_stride += 16;
    const int64_t count = this->column_stride * width;
    if (count > kSmall) this->data = (large_ = std::make_unique_for_overwrite<T[]>(count)).get();
    std::fill_n(this->data, count, T{});
  }
  Zeros(const Zeros&) = delete;
  Zeros& operator=(const Zeros&) = delete;

 private:
  static constexpr int64_t kSmall = 128;  // Elements that need no allocation.
  T small_[kSmall];
  std::unique_ptr<T[]> large_;
};

constexpr int64_t pieces_of(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }

// This class itself runs every task on the calling thread. Sizes alone decide how work is cut into tasks, so a result
// never depends on the number of threads.
class Threads {
 public:
  virtual ~Threads() = default;

  // Calls `task(k)` for each k below `count`. `cycles` is a rough time for all of them on one core.
  template <class Task>
  void for_each(int64_t count, int64_t cycles, const Task& task) {
    run(count, cycles, [](const void* context, int64_t k) { (*static_cast<const Task*>(context))(k); }, &task);
  }

 protected:
  using Function = void (*)(const void* context, int64_t task);
  virtual void run(int64_t count, int64_t /*cycles*/, Function function, const void* context) {
    for (int64_t k = 0; k < count; ++k) function(context, k);
  }
};

}  // namespace spotweld::linalg
