// Attention's forward pass with an online softmax (Dao et al., 2022).
#include "../kernels.h"
#include "attention/score_mask.h"
#include "attention/scores.h"

namespace fastdrop {
namespace {

// Replaces a strip's scores by keep * e^(score - shift), packed, and returns each row's sum from before the drop.
template <class Format, class A>
FD_NOINLINE Vector<A> weigh(Matrix<A> scores, const ScoreMask& mask, int64_t first, int64_t rows, int64_t keys,
                            Vector<A> shifts) {
  Vector<A> sums[kLanes<A>];
  for (int64_t i = 0; i < kLanes<A>; ++i) {
    Vector<A> sum{};
    if (i < rows) {
      A* const row = scores.at(first + i);
      const int16_t* const flags = mask.row(first + i);
      const A shift = shifts[i];
      for (int64_t j = 0; j < keys; j += kLanes<A>) {
        const Vector<A> weight = shifted_exp<Format>(load(row + j), shift);
        sum += weight;
        Format::put(row, j, kept(weight, flags + j));
      }
    }
    sums[i] = sum;
  }
  return fold(sums, plus);
}

template <class T, class Format, class A = typename Format::Word>
class Forward {
 public:
  FD_NOINLINE Forward(const Schedule& schedule, Carver& carver)
      : schedule_(schedule),
        job_(schedule.job),
        scores_(schedule, carver),
        mask_(schedule, carver),
        values_(take_panels<Format>(carver, schedule.keys, job_.value_width)),
        out_(take_matrix<A>(carver, schedule.block_rows, job_.value_width)) {}

  void run(const Block& block, bool new_keys) {
    scores_.pack(block, new_keys);
    if (new_keys) pack_panels<Format>(values_, block.keys_of<const T>(job_.value), schedule_.keys, job_.value_width);
    VisibleKeys<T, A>(schedule_, block).each_tile([&](Tile tile) {
      mask_.draw(block, tile);
      scores_.each_strip(block, tile, [&](int64_t first, int64_t rows, const auto& peaks) {
        update(tile, first, rows, fold(peaks, larger));
      });
      matmul<Format>(out_, scores_.values, values_.from(tile.first / Format::kPack, 0), block.rows, job_.value_width,
                     tile.keys, !tile.is_first);
    });
    finish(block);
  }

 private:
  // Takes a strip into the running softmax. What earlier tiles added fades as the maximum rises.
  FD_INLINE void update(Tile tile, int64_t first, int64_t rows, Vector<A> peak) {
    if (!tile.is_first) peak = larger(peak, load(peaks_ + first));
    const Vector<A> shift = peak == -kInfinity<A> ? Vector<A>{} : peak;
    Vector<A> total = weigh<Format>(scores_.values, mask_, first, rows, tile.keys, shift);
    if (!tile.is_first) {
      const Vector<A> fade = shifted_exp<Widened<A>>(load(peaks_ + first), shift);
      total += fade * load(totals_ + first);
      const Matrix<A> out = out_.from(first);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < out.row; j += kLanes<A>) store(out.at(i) + j, load(out.at(i) + j) * fade[i]);
      }
    }
    store(peaks_ + first, peak);
    store(totals_ + first, total);
  }

  void finish(const Block& block) {
    const Matrix<A> logsumexp = block.rows_of<A>(job_.logsumexp);
    const A scale = A(kept_scale(job_));
    A factors[kBlockRows];
    for (int64_t i = 0; i < block.rows; ++i) {
      const bool fully_masked = totals_[i] == 0;
      *logsumexp.at(i) = fully_masked ? 0 : peaks_[i] + logarithm(totals_[i]);
      factors[i] = fully_masked ? 0 : scale / totals_[i];
    }
    unpack(block.rows_of<T>(job_.out), out_, block.rows, job_.value_width, factors, 1);
  }

  const Schedule& schedule_;
  const AttentionJob& job_;
  Scores<T, Format> scores_;
  ScoreMask mask_;
  const Panels<A> values_;
  const Matrix<A> out_;
  A peaks_[round_up(kBlockRows, kLanes<A>)], totals_[round_up(kBlockRows, kLanes<A>)];
};

}  // namespace

void FD_ISA::attention(const void* launch, int threads) {
  const AttentionJob job = read<AttentionLaunch>(launch).job();
  if (!has_rows(job)) return;
  const Schedule schedule(job, threads);
  with_format(job.dtype, [&](auto element, auto format) {
    using Pass = Forward<decltype(element), decltype(format)>;
    const Scratch scratch(schedule.parts, [&](Carver& carver) { Pass{schedule, carver}; });
    schedule.each_part([&](int part) {
      Carver carver = scratch.carver(part);
      Pass pass(schedule, carver);
      schedule.each_block(part, [&](const Block& block, bool new_keys) { pass.run(block, new_keys); });
    });
  });
}

}  // namespace fastdrop
