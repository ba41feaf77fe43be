// Attention's backward pass, which computes each tile's weights and mask again. The build compiles this once for each
// instruction set, as FD_ISA. With P the softmax and `mean` each row's sum of grad_out * out:
//
//   grad_value  = scale * (keep * P)^T @ grad_out
//   grad_scores = P * (keep * scale * grad_out @ value^T - mean)
//   grad_query  = softmax_scale * grad_scores @ key
//   grad_key    = softmax_scale * grad_scores^T @ query
#include "attention/mask_gradient.h"
#include "attention/scores.h"
#include "attention/tile_mask.h"

namespace fastdrop {
namespace {

// Beyond this, rounding has taken too much of log(sum) from logsumexp: under a mask of the lowest finite value, all.
constexpr double kCoarseLogsumexp = 256;

// P = 2^((score - logsumexp) * log2(e) - correction).
template <class A>
struct RowStatistics {
  static constexpr int64_t kRows = round_up(kBlockRows, kLanes<A>);
  A logsumexp[kRows], correction[kRows], mean[kRows];

  template <class Format>
  static FD_INLINE Vector<A> weight(Vector<A> score, A logsumexp, A correction) {
    return Format::exp2((score - logsumexp) * kLog2E<A> - correction);
  }
};

// Takes kPack rows at a time from row `first`, of which `kLive` exist, and leaves matmul's operands in their place.
// `scores` gets grad_scores with words along its rows. `grads`, which holds grad_out @ value^T, gets words that run
// down the rows: of keep * P in the first and, where there is a second, of grad_scores in that.
template <class Format, int kLive, class A>
FD_NOINLINE void differentiate(Matrix<A> scores, Matrix<A> grads, Matrix<A> grad_mask, const RowStatistics<A>& statistics,
                               const TileMask& mask, A scale, int64_t first, int64_t end, int64_t keys) {
  constexpr int kPack = Format::kPack;
  for (int64_t i = first; i < end; i += kPack) {
    A logsumexp[kLive], correction[kLive], mean[kLive];
    const int16_t* flags[kLive];
    for (int r = 0; r < kLive; ++r) {
      logsumexp[r] = statistics.logsumexp[i + r];
      correction[r] = statistics.correction[i + r];
      mean[r] = statistics.mean[i + r];
      flags[r] = mask.row(i + r);
    }
    for (int64_t j = 0; j < keys; j += kLanes<A>) {
      Vector<A> dropped[kPack] = {}, grad[kPack] = {};
      FD_UNROLL
      for (int r = 0; r < kLive; ++r) {
        const Vector<A> weight = statistics.template weight<Format>(load(scores.at(i + r) + j), logsumexp[r], correction[r]);
        dropped[r] = kept(weight, flags[r] + j);
        grad[r] = weight * (kept(load(grads.at(i + r) + j), flags[r] + j) * scale - mean[r]);
      }
      FD_UNROLL
      for (int r = 0; r < kLive; ++r) {
        Format::put(scores.at(i + r), j, grad[r]);
        if (grad_mask.data) store(grad_mask.at(i + r) + j, load(grad_mask.at(i + r) + j) + grad[r]);
      }
      store(grads.at(i) + j, Format::interleave(dropped));
      if (kPack > 1) store(grads.at(i + 1) + j, Format::interleave(grad));
    }
  }
}

template <class T, class Format, class A = typename Format::Word>
class Backward {
  static constexpr int kPack = Format::kPack;

  static auto writer(const Strided<void>& grad, int64_t columns, A factor) {
    return [&grad, columns, factor](const Block& span, Matrix<A> sum, int64_t first, int64_t rows) {
      unpack(span.keys_of<T>(grad).from(first), sum.from(first), rows, columns, &factor);
    };
  }
  auto key_writer() const { return writer(job_.grad_key, job_.width, A(job_.softmax_scale)); }
  auto value_writer() const { return writer(job_.grad_value, job_.value_width, A(kept_scale(job_))); }

 public:
  Backward(const Schedule& schedule, int part, Carver& carver)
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
        grad_key_(schedule, part, carver, schedule.group * job_.queries, job_.grad_key.data ? job_.keys : 0, job_.width),
        grad_value_(schedule, part, carver, schedule.group * job_.queries, job_.grad_value.data ? job_.keys : 0,
                    job_.value_width),
        grad_mask_(schedule, part, carver) {}

  void run(const Block& block, bool new_keys) {
    pack(block, new_keys);
    find_statistics(block);
    const Matrix<A> grad_key = grad_key_.open(block), grad_value = grad_value_.open(block);
    const Matrix<A> grad_mask = grad_mask_.open(block), scores = scores_.values;
    const Matrix<A> weights_down{grads_.data, 1, grads_.row * kPack};
    const Matrix<A> grads_down = kPack > 1 ? weights_down.from(grads_.row) : scores.transposed();

    schedule_.each_tile(block, [&](Tile tile) {
      mask_.draw(block, tile);
      // grad_value alone does not need this product, and an empty one leaves zeros.
      matmul<Format>(grads_, grad_out_rows_, values_.from(tile.first), block.rows, tile.keys,
                     needs_grad_scores() ? job_.value_width : 0, false);
      scores_.each_strip(block, tile, [&](int64_t first, int64_t rows, const auto&) {
        const Matrix<A> to = grad_mask.data ? grad_mask.from(0, tile.first) : grad_mask;
        const int64_t end = first + rows, whole = end - rows % kPack;
        const A scale = A(kept_scale(job_));
        differentiate<Format, kPack>(scores, grads_, to, statistics_, mask_, scale, first, whole, tile.keys);
        if (whole < end) differentiate<Format, 1>(scores, grads_, to, statistics_, mask_, scale, whole, end, tile.keys);
      });
      if (job_.grad_value.data) {
        matmul<Format>(grad_value.from(tile.first), weights_down, grad_out_, tile.keys, job_.value_width, block.rows, true);
      }
      if (job_.grad_key.data) {
        matmul<Format>(grad_key.from(tile.first), grads_down, queries_, tile.keys, job_.width, block.rows, true);
      }
      if (job_.grad_query.data) {
        matmul<Format>(grad_query_, scores, keys_.from(tile.first / kPack, 0), block.rows, job_.width, tile.keys,
                       tile.first > 0);
      }
    });

    const A softmax_scale = A(job_.softmax_scale);
    if (job_.grad_query.data) unpack(block.rows_of<T>(job_.grad_query), grad_query_, block.rows, job_.width, &softmax_scale);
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

  void find_statistics(const Block& block) {
    const Matrix<const T> out = block.rows_of<const T>(job_.out), grad_out = block.rows_of<const T>(job_.grad_out);
    const Matrix<const A> logsumexp = block.rows_of<const A>(job_.logsumexp);
    const int64_t width = job_.value_width;
    bool coarse = false;
    Vector<A> sums[kLanes<A>] = {};
    for (int64_t first = 0; first < block.rows; first += kLanes<A>) {
      for (int64_t i = first; i < least(first + kLanes<A>, block.rows); ++i) {
        Vector<A> sum{};
        for (int64_t j = 0; j < width; j += kLanes<A>) {
          sum += load_some<A>(out.at(i, j), out.column, width - j) * load_some<A>(grad_out.at(i, j), grad_out.column, width - j);
        }
        sums[i - first] = sum;
        statistics_.logsumexp[i] = *logsumexp.at(i);
        statistics_.correction[i] = 0;
        coarse |= __builtin_fabs(statistics_.logsumexp[i]) > kCoarseLogsumexp;
      }
      store(statistics_.mean + first, fold(sums, plus));
    }
    if (coarse) correct_statistics(block);
  }

  // Sums the weights in a pass of its own, and sets the corrections that bring each sum to 1.
  FD_NOINLINE void correct_statistics(const Block& block) {
    Vector<A> sums[kBlockRows] = {};
    schedule_.each_tile(block, [&](Tile tile) {
      scores_.each_strip(block, tile, [&](int64_t first, int64_t rows, const auto&) {
        for (int64_t i = first; i < first + rows; ++i) {
          for (int64_t j = 0; j < tile.keys; j += kLanes<A>) {
            sums[i] += statistics_.template weight<Format>(load(scores_.values.at(i) + j), statistics_.logsumexp[i], 0);
          }
        }
      });
    });
    for (int64_t i = 0; i < block.rows; ++i) {
      double total = 0;
      for (int lane = 0; lane < kLanes<A>; ++lane) total += sums[i][lane];
      if (total > 0) statistics_.correction[i] = A(__builtin_log2(total));
    }
  }

  const Schedule& schedule_;
  const AttentionJob& job_;
  Scores<T, Format> scores_;
  TileMask mask_;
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

void FD_ISA::attention_backward(const AttentionJob& job, int threads) {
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
