// Moves a sample's kept channels between x, a packed image with the channels innermost, and a matrix of windows.
// A window has the kept channels of one tap after another, with no padding between them.
#pragma once

#include "../../skip.h"
#include "../matrix/activated.h"
#include "../matrix/pack.h"
#include "../parallel.h"

namespace fastdrop {
namespace {

constexpr int64_t kPixelBlock = 16;  // whole cache lines of a plane

// The channels that a sample keeps, out of a range of them.
template <class A>
class Kept {
 public:
  Kept(const SkipJob& job, Carver& carver) : job_(job), channels_(carver.take<int64_t>(job.most_kept)) {}

  void choose(int64_t sample, Range range) {
    const A* const keep = job_.at<A>(SkipJob::keep) + sample * job_.channels;
    sample_ = sample, range_ = range, count_ = 0;
    for (int64_t c = range.first; c < range.first + range.size; ++c) {
      if (keep[c] != 0) channels_[count_++] = c, scale_ = keep[c];
    }
  }

  int64_t count() const { return count_; }
  int64_t depth() const { return count_ * job_.taps; }

  // Calls f(a row of the windows' weight, its row in the transposed weight).
  template <class F>
  FD_INLINE void each_weight_row(F f) const {
    for (int64_t t = 0; t < job_.taps; ++t) {
      for (int64_t k = 0; k < count_; ++k) f(t * count_ + k, channels_[k] * job_.weight_strides[0] + t * job_.weight_strides[1]);
    }
  }

  // These pixels of x, into the same rows of the image.
  FD_NOINLINE void pack(Matrix<A> image, Range pixels) const {
    const Matrix<A> x = sample_of(SkipJob::x);
    each_block(pixels, [&](Range block) {
      each_element(block, [&](int64_t p, int64_t k, int64_t c) { *image.at(p, k) = *x.at(p, c); });
      each_vector(block, [&](int64_t p, int64_t k) {
        Vector<A> value = load_some<A>(image.at(p, k), 1, count_ - k);
        if (job_.activation != Activation::none) value = activated<A>(job_.activation, value, value, false);
        store(image.at(p, k), value * scale_);
      });
    });
  }

  // Writes grad_x for the whole range of channels, given the image's gradient. `room` is an image's worth of scratch.
  FD_NOINLINE void spread(Matrix<A> grad, Matrix<A> room) const {
    const Matrix<A> x = sample_of(SkipJob::x), grad_x = sample_of(SkipJob::grad_x);
    each_block({0, job_.input_pixels}, [&](Range block) {
      if (job_.activation != Activation::none) {
        each_element(block, [&](int64_t p, int64_t k, int64_t c) { *room.at(p - block.first, k) = *x.at(p, c); });
        each_vector(block, [&](int64_t p, int64_t k) {
          const Vector<A> value = load_some<A>(room.at(p - block.first, k), 1, count_ - k);
          store(grad.at(p, k), activated<A>(job_.activation, value, load(grad.at(p, k)), true));
        });
      }
      const Matrix<A> corner = grad_x.from(block.first, range_.first);
      if (grad_x.column == 1) clear(corner, block.size, range_.size);
      if (grad_x.column != 1) clear(corner.transposed(), range_.size, block.size);
      each_element(block, [&, scale = scale_](int64_t p, int64_t k, int64_t c) { *grad_x.at(p, c) = *grad.at(p, k) * scale; });
    });
  }

  // Whole vectors are written, so a row of `windows` needs one to spare.
  FD_NOINLINE void unfold(Matrix<A> windows, Matrix<A> image, Range pixels) const {
    each_window(pixels, [&](int64_t row, int64_t column, int64_t source, int64_t k) {
      store(windows.at(row) + column + k, source < 0 ? Vector<A>{} : load(image.at(source) + k));
    });
  }

  // Adds each window back. What lies past a tap's channels goes into the image's padding.
  FD_NOINLINE void fold(Matrix<A> image, Matrix<A> windows, Range pixels) const {
    each_window(pixels, [&](int64_t row, int64_t column, int64_t source, int64_t k) {
      if (source >= 0) store(image.at(source) + k, load(image.at(source) + k) + load(windows.at(row) + column + k));
    });
  }

 private:
  Matrix<A> sample_of(SkipJob::Operand operand) const {
    A* const data = job_.at<A>(operand);
    return {data ? data + sample_ * job_.x_strides[0] : data, job_.x_strides[1], job_.x_strides[2]};
  }

  template <class F>
  FD_INLINE void each_block(Range pixels, F f) const {
    for (int64_t p = 0; p < pixels.size; p += kPixelBlock) f(Range{pixels.first + p, least(kPixelBlock, pixels.size - p)});
  }

  // Calls f(pixel, place among the kept, channel), in the order of x's memory.
  template <class F>
  FD_INLINE void each_element(Range block, F f) const {
    const int64_t end = block.first + block.size;
    if (job_.x_strides[2] == 1) {
      for (int64_t p = block.first; p < end; ++p) {
        for (int64_t k = 0; k < count_; ++k) f(p, k, channels_[k]);
      }
    } else {
      for (int64_t k = 0; k < count_; ++k) {
        for (int64_t p = block.first; p < end; ++p) f(p, k, channels_[k]);
      }
    }
  }

  template <class F>
  FD_INLINE void each_vector(Range block, F f) const {
    for (int64_t p = block.first; p < block.first + block.size; ++p) {
      for (int64_t k = 0; k < count_; k += kLanes<A>) f(p, k);
    }
  }

  // Calls f(window, its tap's first column, the tap's input pixel, place among the kept) for each vector, in order.
  template <class F>
  FD_INLINE void each_window(Range pixels, F f) const {
    const int64_t taps = job_.taps, count = count_;
    const int32_t* sources = job_.at<int32_t>(SkipJob::sources) + pixels.first * taps;
    for (int64_t row = 0; row < pixels.size; ++row) {
      for (int64_t t = 0; t < taps; ++t) {
        const int64_t source = *sources++;
        for (int64_t k = 0; k < count; k += kLanes<A>) f(row, t * count, source, k);
      }
    }
  }

  const SkipJob& job_;
  int64_t* const channels_;
  int64_t sample_ = 0, count_ = 0;
  Range range_{};
  A scale_ = 0;
};

}  // namespace
}  // namespace fastdrop
