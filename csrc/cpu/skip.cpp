// The convolution of skip.h, as products of a tile of windows with the kept rows of the weight.
#include "../kernels.h"
#include "skip/image.h"
#include "skip/weights.h"

namespace fastdrop {
namespace {

constexpr int64_t kTilePixels = 96;
constexpr int64_t kPartChannels = 64;  // in backward. Further parts split the samples, and add a term to grad_weight

// What both passes need for up to `most_kept` channels in `inputs` pixels of a sample.
template <class A>
struct Buffers {
  using Format = Widened<A>;

  Buffers(const SkipJob& job, Carver& carver, int64_t inputs, int64_t most_kept)
      : job(job),
        kept(job, carver),
        most_depth(most_kept * job.taps),
        image(take_matrix<A>(carver, inputs, most_kept)),
        // An odd number of vectors puts neighbouring rows in different cache sets.
        windows(take_matrix<A>(carver, kTilePixels, (divide_up(most_depth, kLanes<A>) + 1 | 1) * kLanes<A>)),
        tile(take_matrix<A>(carver, kTilePixels, job.outputs)) {}

  template <class T>
  Matrix<T> pixels_of(SkipJob::Operand operand, int64_t sample, int64_t first) const {
    return Matrix<T>{job.at<A>(operand) + sample * job.out_strides[0], job.out_strides[1], job.out_strides[2]}.from(first);
  }

  const SkipJob& job;
  Kept<A> kept;
  const int64_t most_depth;
  const Matrix<A> image, windows, tile;
};

// A part takes a stretch of the output pixels of all samples.
template <class A>
class ConvForward : Buffers<A> {
  using B = Buffers<A>;
  using B::job, B::kept, B::image, B::windows, B::tile;
  using typename B::Format;

 public:
  FD_NOINLINE ConvForward(const SkipJob& job, Carver& carver, int64_t longest_stretch)
      : B(job, carver, job.inputs_under(longest_stretch), job.most_kept),
        weight_(take_panels<Format>(carver, B::most_depth, job.outputs)) {}

  void run(Range stretch, Matrix<A> weight) {
    for (int64_t start = stretch.first, end = start + stretch.size, count; start < end; start += count) {
      count = least(end - start, job.pixels - start % job.pixels);
      convolve(start / job.pixels, {start % job.pixels, count}, weight);
    }
  }

 private:
  void convolve(int64_t sample, Range pixels, Matrix<A> weight) {
    kept.choose(sample, {0, job.channels});
    const Range inputs = inputs_of(pixels);
    const Matrix<A> placed = image.from(-inputs.first);
    kept.pack(placed, inputs);
    kept.each_weight_row([&](int64_t to, int64_t from) {
      pack_panels<Format>(weight_.from(to, 0), Matrix<const A>{weight.at(from), 0}, 1, job.outputs);
    });
    const A* const bias = job.template at<A>(SkipJob::bias);
    for (int64_t done = 0; done < pixels.size; done += kTilePixels) {
      const Range part{pixels.first + done, least(kTilePixels, pixels.size - done)};
      kept.unfold(windows, placed, part);
      if (bias) pack_rows<Format>(tile, Matrix<const A>{bias, 0}, part.size, job.outputs);
      matmul<Format>(tile, windows, weight_, part.size, job.outputs, kept.depth(), bias, exact_step(kept.depth()));
      unpack_any(B::template pixels_of<A>(SkipJob::out, sample, part.first), tile, part.size, job.outputs, A(1));
    }
  }

  // The input pixels that these windows lie between.
  Range inputs_of(Range pixels) const {
    const int32_t* const sources = job.template at<int32_t>(SkipJob::sources) + pixels.first * job.taps;
    int64_t first = job.input_pixels, end = 0;
    for (int64_t i = 0; i < pixels.size * job.taps; ++i) {
      if (sources[i] >= 0) first = least(first, sources[i]), end = most(end, sources[i] + 1);
    }
    return {first, most(end - first, 0)};
  }

  const Panels<A> weight_;
};

// A part takes a range of the input channels in one term's samples, so that no two write to the same element.
template <class A>
class ConvBackward : Buffers<A> {
  using B = Buffers<A>;
  using B::job, B::kept, B::image, B::windows, B::tile, B::most_depth;
  using typename B::Format;

 public:
  FD_NOINLINE ConvBackward(const SkipJob& job, Carver& carver, int64_t most_kept)
      : B(job, carver, job.input_pixels, most_kept),
        for_x_(job.addresses[SkipJob::grad_x]),
        for_weight_(job.addresses[SkipJob::grad_weight]),
        grad_image_(take_matrix<A>(carver, job.input_pixels * for_x_, most_kept)),
        rows_(take_matrix<A>(carver, most_depth, job.outputs)),
        grad_planes_(take_matrix<A>(carver, job.outputs, kTilePixels + kLanes<A>)),
        weight_(carver, most_depth * for_x_, job.outputs),
        grad_(carver, job.outputs, kTilePixels) {}

  // It adds to `sums`, which are laid out as the weight.
  void run(Range samples, Range channels, Matrix<A> weight, Matrix<A> sums) {
    for (int64_t c = channels.first; for_weight_ && c < channels.first + channels.size; ++c) {
      clear(Matrix<A>{sums.at(c * job.weight_strides[0]), job.weight_strides[1] * sums.row}, job.taps, sums.row);
    }
    for (int64_t sample = samples.first; sample < samples.first + samples.size; ++sample) {
      kept.choose(sample, channels);
      if (for_x_) input_gradient(sample, weight);
      if (for_weight_) add_weight_gradient(sample, sums);
    }
  }

 private:
  template <class F>
  void each_tile(int64_t sample, F f) const {
    for (int64_t first = 0; first < job.pixels && kept.count(); first += kTilePixels) {
      f(Range{first, least(kTilePixels, job.pixels - first)}, B::template pixels_of<const A>(SkipJob::grad, sample, first));
    }
  }

  void input_gradient(int64_t sample, Matrix<A> weight) {
    kept.each_weight_row([&](int64_t to, int64_t from) { std::memcpy(rows_.at(to), weight.at(from), job.outputs * sizeof(A)); });
    weight_.pack(Matrix<const A>{rows_.data, rows_.row}, kept.depth());
    clear(grad_image_, job.input_pixels, grad_image_.row);
    each_tile(sample, [&](Range pixels, Matrix<const A> grad) {
      // A left-hand operand may lie either way, so this copies whole vectors.
      const bool is_planar = grad.column != 1;
      if (is_planar) pack_rows<Format>(grad_planes_, grad.transposed(), job.outputs, pixels.size);
      if (!is_planar) pack_rows<Format>(tile, grad, pixels.size, job.outputs);
      const Matrix<A> left = is_planar ? grad_planes_.transposed() : tile;
      matmul<Format>(windows, left, weight_.from(0), pixels.size, kept.depth(), job.outputs, false, exact_step(job.outputs));
      // The last tap's last vector reaches past the product, where stale bits could be slow subnormals.
      clear(windows.from(0, kept.depth()), pixels.size, kLanes<A>);
      kept.fold(grad_image_, windows, pixels);
    });
    kept.spread(grad_image_, image);
  }

  void add_weight_gradient(int64_t sample, Matrix<A> sums) {
    kept.pack(image, {0, job.input_pixels});
    each_tile(sample, [&](Range pixels, Matrix<const A> grad) {
      kept.unfold(windows, image, pixels);
      grad_.pack(grad.transposed(), job.outputs, pixels.size);
      matmul<Format>(rows_, windows.transposed(), grad_.from(0), kept.depth(), job.outputs, pixels.size, pixels.first > 0);
    });
    kept.each_weight_row([&](int64_t from, int64_t to) {
      add_to(sums.from(to), rows_.from(from), 1, job.outputs);
    });
  }

  const bool for_x_, for_weight_;
  const Matrix<A> grad_image_;
  const Matrix<A> rows_;  // the kept rows of the weight, and then of its gradient
  const Matrix<A> grad_planes_;
  Transposed<Format> weight_, grad_;
};

// Calls work(pass, part, weights) with a Pass(job, carver, arguments...) of each part's own.
template <class A, template <class> class Pass, class Work, class... Arguments>
void each_part(const SkipJob& job, int threads, int parts, int terms, Work work, Arguments... arguments) {
  const Scratch scratch(parts, [&](Carver& carver) { Pass<A>{job, carver, arguments...}; }, Weights<A>(job, terms).bytes());
  const Weights<A> weights(job, terms, scratch.shared());
  const bool reads_weight = job.addresses[SkipJob::out] || job.addresses[SkipJob::grad_x];
  if (reads_weight) parallel(threads, parts, [&](int part) { weights.read(part, parts); });
  parallel(threads, parts, [&](int part) {
    Carver carver = scratch.carver(part);
    Pass<A> pass(job, carver, arguments...);
    work(pass, part, weights);
  });
  if (job.addresses[SkipJob::grad_weight]) parallel(threads, parts, [&](int part) { weights.write_gradient(part, parts); });
}

template <class A>
void run(const SkipJob& job, int threads) {
  if (!job.addresses[SkipJob::grad]) {
    const Range all{0, job.batch * job.pixels};
    const int parts = int(least(threads, divide_up(all.size, kTilePixels)));
    const auto work = [&](auto& pass, int part, const auto& weights) {
      pass.run(all.share(part, parts, 1), weights.transposed());
    };
    return each_part<A, ConvForward>(job, threads, parts, 0, work, divide_up(all.size, parts));
  }
  const Range samples{0, job.batch}, channels{0, job.channels};
  const int64_t units = divide_up(job.channels, kLanes<A>);
  const int terms = int(least(job.batch, divide_up(threads, most(1, job.channels / kPartChannels))));
  const int across = int(least(threads / terms, units));
  const auto work = [&](auto& pass, int part, const auto& weights) {
    const int term = part / across;
    const Range own = channels.share(part % across, across, kLanes<A>);
    pass.run(samples.share(term, terms, 1), own, weights.transposed(), weights.term(term));
  };
  each_part<A, ConvBackward>(job, threads, terms * across, terms, work, least(job.most_kept, divide_up(units, across) * kLanes<A>));
}

}  // namespace

void FD_ISA::skip(const void* block, int threads) {
  const SkipJob job = read<SkipJob>(block);
  job.dtype == DType::float64 ? run<double>(job, threads) : run<float>(job, threads);
}

}  // namespace fastdrop
