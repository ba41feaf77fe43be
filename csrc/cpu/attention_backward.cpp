// Attention's backward pass, which computes each tile's weights and mask again.
// With P the softmax, and G as softmax_gradient.h has it:
//
//   grad_value = scale * (keep * P)^T @ grad_out
//   grad_mask  = scale * G
//   grad_query = scale * softmax_scale * G @ key
//   grad_key   = scale * softmax_scale * G^T @ query
#include "../kernels.h"
#include "attention/mask_gradient.h"
#include "attention/scores.h"
#include "attention/softmax_gradient.h"

namespace fastdrop {
namespace {

template <class T, class Format, class A = typename Format::Word>
class Backward {
  static constexpr int kPack = Format::kPack;

  static auto writer(const Strided<void>& grad, int64_t columns, A factor) {
    return [&grad, columns, factor](const Block& span, Matrix<A> sum, int64_t first, int64_t rows) {
      unpack(span.keys_of<T>(grad).from(first), sum.from(first), rows, columns, &factor);
    };
  }
  auto key_writer() const { return writer(job_.grad_key, job_.width, score_scale()); }
  auto value_writer() const { return writer(job_.grad_value, job_.value_width, A(kept_scale(job_))); }

 public:
  FD_NOINLINE Backward(const Schedule& schedule, int part, Carver& carver)
      : schedule_(schedule),
        job_(schedule.job),
        scores_(schedule, carver),
        mask_(schedule, carver),
        grads_(take_tile<A>(schedule, carver)),
        grad_out_rows_(take_matrix<A>(carver, schedule.block_rows, divide_up(job_.value_width, kPack))),
        grad_query_(take_matrix<A>(carver, schedule.block_rows, job_.width)),
        grad_out_(take_panels<Format>(carver, schedule.block_rows, job_.value_width)),
        queries_(take_panels<Format>(carver, schedule.block_rows, job_.width)),
        keys_(take_panels<Format>(carver, schedule.keys, job_.width)),
        values_(carver, schedule.keys, job_.value_width),
        grad_key_(key_sum(part, carver, job_.grad_key, job_.width)),
        grad_value_(key_sum(part, carver, job_.grad_value, job_.value_width)),
        grad_mask_(schedule, part, carver) {}

  void run(const Block& block, bool new_keys) {
    pack(block, new_keys);
    const VisibleKeys<T, A> visible(schedule_, block);
    find_statistics(block, visible);
    const Matrix<A> grad_key = grad_key_.open(block), grad_value = grad_value_.open(block);
    const Matrix<A> grad_mask = grad_mask_.open(block);
    const Matrix<A> weights_down{grads_.data, 1, grads_.row * kPack};
    const Matrix<A> grads_down = kPack > 1 ? weights_down.from(grads_.row) : scores_.values.transposed();
    const int64_t rows = block.rows, width = job_.width;

    visible.each_tile([&](Tile tile) {
      const int64_t first = tile.first, keys = tile.keys;
      differentiate_tile(block, tile, visible.fit_one_tile(), grad_mask.data ? grad_mask.from(0, first) : grad_mask);
      if (job_.grad_value.data) {
        matmul<Format>(grad_value.from(first), weights_down, grad_out_, keys, job_.value_width, rows, true);
      }
      if (job_.grad_key.data) matmul<Format>(grad_key.from(first), grads_down, queries_, keys, width, rows, true);
      if (job_.grad_query.data) {
        matmul<Format>(grad_query_, scores_.values, keys_.from(first / kPack, 0), rows, width, keys, !tile.is_first);
      }
    });

    const A factor = score_scale();
    if (job_.grad_query.data) unpack(block.rows_of<T>(job_.grad_query), grad_query_, rows, width, &factor);
    grad_key_.close(block, key_writer());
    grad_value_.close(block, value_writer());
    grad_mask_.close(block);
  }

  void merge() const {
    grad_key_.merge(key_writer());
    grad_value_.merge(value_writer());
    grad_mask_.merge();
  }

 private:
  bool needs_grad_scores() const { return job_.grad_query.data || job_.grad_key.data || job_.grad_mask.data; }
  A score_scale() const { return A(kept_scale(job_) * job_.softmax_scale); }

  SharedSum<A> key_sum(int part, Carver& carver, const Strided<void>& grad, int64_t columns) const {
    return {schedule_, part, carver, schedule_.group * job_.queries, grad.data ? job_.keys : 0, columns};
  }

  void pack(const Block& block, bool new_keys) {
    const Matrix<const T> grad_out = block.rows_of<const T>(job_.grad_out);
    scores_.pack(block, new_keys);
    if (job_.grad_key.data) pack_panels<Format>(queries_, block.rows_of<const T>(job_.query), block.rows, job_.width);
    if (job_.grad_query.data && new_keys) {
      pack_panels<Format>(keys_, block.keys_of<const T>(job_.key), schedule_.keys, job_.width);
    }
    if (job_.grad_value.data) pack_panels<Format>(grad_out_, grad_out, block.rows, job_.value_width);
    if (!needs_grad_scores()) return;
    pack_rows<Format>(grad_out_rows_, grad_out, block.rows, job_.value_width);
    if (new_keys) values_.pack(block.keys_of<const T>(job_.value), schedule_.keys);
  }

  // Draws the tile's mask, and fills grads_.
  void start_tile(const Block& block, Tile tile) {
    mask_.draw(block, tile);
    // grad_value alone does not need this product, and an empty one leaves zeros.
    const int64_t depth = needs_grad_scores() ? job_.value_width : 0;
    matmul<Format>(grads_, grad_out_rows_, values_.from(tile.first), block.rows, tile.keys, depth, false);
  }

  void differentiate_tile(const Block& block, Tile tile, bool has_whole_rows, Matrix<A> grad_mask) {
    start_tile(block, tile);
    scores_.each_strip(block, tile, [&](int64_t first, int64_t rows, const auto&) {
      if (has_whole_rows) {
        // With whole rows at hand, the statistics need not inherit the rounding of logsumexp.
        statistics_.take(first, recover<true>(tile, first, rows));
      } else {
        recover<false>(tile, first, rows);
      }
      differentiate<Format>(scores_.values, grads_, grad_mask, statistics_, mask_, first, rows, tile.keys);
    });
  }

  template <bool kSums>
  FD_INLINE WeightSums<A> recover(Tile tile, int64_t first, int64_t rows) const {
    // The format's exponential may be only as exact as the operands, and a float32 attn_mask's gradient is finer.
    const bool is_fine = job_.grad_mask.data && job_.mask_kind == MaskKind::additive_float32;
    const auto recover = is_fine ? recover_weights<Widened<A>, kSums, A> : recover_weights<Format, kSums, A>;
    return recover(scores_.values, grads_, statistics_, mask_, first, rows, tile.keys);
  }

  void find_statistics(const Block& block, const VisibleKeys<T, A>& visible) {
    const Matrix<const A> logsumexp = block.rows_of<const A>(job_.logsumexp);
    for (int64_t i = 0; i < block.rows; ++i) {
      statistics_.logsumexp[i] = *logsumexp.at(i);
      statistics_.normaliser[i] = 1;
    }
    if (!visible.fit_one_tile()) sum_rows(block, visible);
  }

  // This costs a pass of its own over the tiles. The output would give each row's mean for less, but only as exactly as
  // it is stored, and the caller could then not change it.
  FD_NOINLINE void sum_rows(const Block& block, const VisibleKeys<T, A>& visible) {
    WeightSums<A> sums[divide_up(kBlockRows, kLanes<A>)] = {};
    visible.each_tile([&](Tile tile) {
      start_tile(block, tile);
      scores_.each_strip(block, tile, [&](int64_t first, int64_t rows, const auto&) {
        WeightSums<A>& strip = sums[first / kLanes<A>];
        const WeightSums<A> added = recover<true>(tile, first, rows);
        strip = {strip.plain + added.plain, strip.with_grads + added.with_grads};
        statistics_.take(first, strip);
      });
    });
  }

  const Schedule& schedule_;
  const AttentionJob& job_;
  Scores<T, Format> scores_;
  ScoreMask mask_;
  const Matrix<A> grads_, grad_out_rows_, grad_query_;
  const Panels<A> grad_out_, queries_, keys_;
  Transposed<Format> values_;
  const SharedSum<A> grad_key_, grad_value_;
  const MaskGradient<T, A> grad_mask_;
  RowStatistics<A> statistics_;
};

void clear(const Strided<void>& grad, int64_t size, int64_t batch, int64_t heads, int64_t rows, int64_t columns) {
  if (!grad.data) return;
  for (int64_t b = 0; b < (grad.batch ? batch : 1); ++b) {
    for (int64_t h = 0; h < (grad.head ? heads : 1); ++h) {
      for (int64_t i = 0; i < (grad.row ? rows : 1); ++i) {
        char* const row = static_cast<char*>(grad.data) + (b * grad.batch + h * grad.head + i * grad.row) * size;
        std::memset(row, 0, (grad.column ? columns : 1) * size);
      }
    }
  }
}

// With no query rows, the gradients that are sums over them may still have elements.
void clear_sums(const AttentionJob& job, int64_t size) {
  clear(job.grad_key, size, job.batch, job.kv_heads, job.keys, job.width);
  clear(job.grad_value, size, job.batch, job.kv_heads, job.keys, job.value_width);
  const int64_t mask_size = job.mask_kind == MaskKind::additive ? size : sizeof(float);
  clear(job.grad_mask, mask_size, job.batch, job.heads, job.queries, job.keys);
}

}  // namespace

void FD_ISA::attention_backward(const void* launch, int threads) {
  const AttentionJob job = read<AttentionLaunch>(launch).job();
  with_format(job.dtype, [&](auto element, auto format) {
    if (!has_rows(job)) return clear_sums(job, sizeof element);
    using Pass = Backward<decltype(element), decltype(format)>;
    const Schedule schedule(job, threads, shared_by_batch_only(job.grad_mask));
    const Scratch scratch(schedule.parts, [&](Carver& carver) { Pass{schedule, 0, carver}; });
    schedule.each_part([&](int part) {
      Carver carver = scratch.carver(part);
      Pass pass(schedule, part, carver);
      schedule.each_block(part, [&](const Block& block, bool new_keys) { pass.run(block, new_keys); });
    });
    if (schedule.parts == 1) return;
    schedule.each_part([&](int part) {
      Carver carver = scratch.carver(part);
      Pass(schedule, part, carver).merge();
    });
  });
}

}  // namespace fastdrop
