// The passes of samples.h on a CPU.
#include "../samples.h"

#include <tuple>

#include "../kernels.h"
#include "../philox.h"
#include "parallel.h"
#include "scratch.h"

namespace fastdrop {
namespace {

constexpr int kBlocks = 4;            // of Philox, for the number of kept samples, the rotation and 14 rounds
constexpr int64_t kPlainLine = 4096;  // elements that a thread takes at once, where there is no gamma
constexpr int kTermsInFloat = 32;     // a longer sum goes on in double

class Order {
 public:
  static size_t bytes(const SamplesJob& job) { return 2 * round_up(job.samples, kLanes<uint32_t>) * sizeof(uint32_t); }

  FD_NOINLINE Order(const SamplesJob& job, void* memory)
      : job_(job), places_(static_cast<uint32_t*>(memory)), samples_(places_ + round_up(job.samples, kLanes<uint32_t>)) {
    uint32_t words[kBlocks][4] = {{0}, {1}, {2}, {3}};
    philox<ScalarWords>(words, split_key(job.key.read()));
    const uint32_t count = uint32_t(job.samples);
    const auto below_count = [&](uint32_t word) { return uint32_t(uint64_t(word) * count >> 32); };
    kept_ = count - ((count * ((job.threshold + 0xFFFF) >> 16) + words[0][0]) >> 32);
    for (uint32_t first = 0; first < count; first += kLanes<uint32_t>) {
      Bits place = lane_numbers<uint32_t>() + first + below_count(words[0][1]);
      place = place < count ? place : place - count;
      for (int round = 2; round < 4 * kBlocks; ++round) {
        const uint32_t word = words[round / 4][round % 4];
        Bits partner = below_count(word) + count - place;
        partner = partner < count ? partner : partner - count;
        const Bits mixed = (larger(place, partner) ^ word) * 0x9E3779B9u;
        place = Ints((mixed ^ mixed >> 16) * 0xD2511F53u) < 0 ? partner : place;
      }
      write(places_ + first, place);
    }
    for (uint32_t sample = 0; sample < count; ++sample) samples_[row_of(sample)] = sample;
  }

  int64_t row_of(int64_t sample) const { return job_.rows == job_.samples ? sample : places_[sample]; }
  int64_t sample_at(int64_t row) const { return samples_[row]; }
  bool is_kept(int64_t sample) const { return places_[sample] < kept_; }

  double weight(int64_t sample) const {
    if (row_of(sample) >= job_.rows) return 0;
    if (job_.weights == SamplesJob::Weights::ones) return 1;
    return !is_kept(sample) ? 0 : job_.weights == SamplesJob::Weights::scaled ? job_.scale : 1;
  }

 private:
  const SamplesJob& job_;
  uint32_t *places_, *samples_;
  uint64_t kept_;
};

// Calls f(offset, lanes) for each vector of a line. In all but the last, the compiler sees that it is whole.
template <class T, class F>
FD_INLINE void each_vector(int64_t length, F f) {
  int64_t i = 0;
  for (; i + kLanes<T> <= length; i += kLanes<T>) f(i, kLanes<T>);
  if (i < length) f(i, length - i);
}

// out = weight * gamma * source + added. Any of the three may be null, and then out is `added` or 0 if source is.
template <class Source, class Out, class T>
void scale_line(const Source* source, const T* gamma, T weight, const Out* added, Out* out, int64_t length) {
  each_vector<T>(length, [=](int64_t i, int64_t lanes) __attribute__((always_inline)) {
    Vector<T> value{};
    if (source) value = load_some<T>(source + i, 1, lanes) * weight;
    if (source && gamma) value *= load_some<T>(gamma + i, 1, lanes);
    if (added) value += load_some<T>(added + i, 1, lanes);
    store_some<T>(out + i, value, lanes);
  });
}

// One part's share of gamma's gradient.
template <class T>
class ChannelSums {
 public:
  ChannelSums(Carver& carver, int64_t channels)
      : room_(round_up(channels, kLanes<T>)), totals_(carver.take<double>(room_)), recent_(carver.take<T>(room_)) {}

  double total(int64_t channel) const { return totals_[channel]; }

  FD_NOINLINE void clear() {
    for (int64_t i = 0; i < room_; ++i) totals_[i] = recent_[i] = 0;
  }

  template <class A, class B>
  void add(const A* first, const B* second, T weight, int64_t length) {
    each_vector<T>(length, [=, recent = recent_](int64_t i, int64_t lanes) __attribute__((always_inline)) {
      store(recent + i, load(recent + i) + load_some<T>(first + i, 1, lanes) * weight * load_some<T>(second + i, 1, lanes));
    });
    if (++terms_ == kTermsInFloat) flush();
  }

  FD_NOINLINE void flush() {
    for (int64_t i = 0; i < room_; ++i) totals_[i] += recent_[i], recent_[i] = 0;
    terms_ = 0;
  }

 private:
  const int64_t room_;
  double* const totals_;
  T* const recent_;
  int terms_ = 0;
};

template <class Row, class Sample>
void move(const SamplesJob& job, int threads) {
  using T = Accumulator<Row>;
  const auto [source, gamma_address, other, out, grad_gamma, drawn] = job.addresses;
  const T* const gamma = static_cast<const T*>(gamma_address);
  const bool takes = job.pass == SamplesJob::Pass::take;
  const int64_t width = gamma ? job.channels : kPlainLine, lines = divide_up(job.size, width);
  const int64_t count = takes ? job.rows : job.samples, summed = grad_gamma ? width : 0;
  const int parts = count * job.size <= kMostSerial ? 1 : threads;
  const Scratch scratch(parts, [&](Carver& carver) { ChannelSums<T>(carver, summed); }, Order::bytes(job));
  const Order order(job, scratch.shared());
  const auto sums_of = [&](int part) {
    Carver carver = scratch.carver(part);
    return ChannelSums<T>(carver, summed);
  };

  parallel(threads, parts, [&, source = source, other = other, out = out](int part) {
    ChannelSums<T> sums = sums_of(part);
    sums.clear();
    const Range share = Range{0, count * lines}.share(part, parts, 1);
    const int64_t end = share.first + share.size;
    for (int64_t index = share.first / lines; index * lines < end; ++index) {
      const int64_t sample = takes ? order.sample_at(index) : index, row = takes ? index : order.row_of(index);
      const T weight = T(order.weight(sample));
      for (int64_t line = most(share.first - index * lines, 0); line < least(end - index * lines, lines); ++line) {
        const int64_t in_batch = sample * job.size + line * width, in_rows = row * job.size + line * width;
        const int64_t length = least(width, job.size - line * width);
        if (takes) {
          const Sample* const from = weight ? static_cast<const Sample*>(source) + in_batch : nullptr;
          if (summed && from) sums.add(from, static_cast<const Row*>(other) + in_rows, weight, length);
          scale_line<Sample, Row>(from, gamma, weight, nullptr, static_cast<Row*>(out) + in_rows, length);
        } else {
          const Row* const from = weight ? static_cast<const Row*>(source) + in_rows : nullptr;
          const Sample* const added = other ? static_cast<const Sample*>(other) + in_batch : nullptr;
          scale_line(from, gamma, weight, added, static_cast<Sample*>(out) + in_batch, length);
        }
      }
    }
    sums.flush();
  });

  for (int64_t channel = 0; channel < summed; ++channel) {
    double total = 0;
    for (int part = 0; part < parts; ++part) total += sums_of(part).total(channel);
    static_cast<T*>(grad_gamma)[channel] = T(total);
  }
  if (drawn) *static_cast<int64_t*>(drawn) = job.key.read();
}

void write_table(const SamplesJob& job) {
  const Scratch scratch(1, [](Carver&) {}, Order::bytes(job));
  const Order order(job, scratch.shared());
  int64_t* const table = static_cast<int64_t*>(job.addresses[SamplesJob::out]);
  for (int64_t i = 0; i < job.samples; ++i) {
    table[i] = order.row_of(i), table[job.samples + i] = order.sample_at(i), table[2 * job.samples + i] = order.is_kept(i);
  }
}

}  // namespace

void FD_ISA::samples(const void* block, int threads) {
  using Types = std::tuple<Half, BFloat, float, double>;
  const SamplesJob job = read<SamplesJob>(block);
  if (job.pass == SamplesJob::Pass::table) return write_table(job);
  with_types(job, [&](auto in, auto out) {
    move<std::tuple_element_t<in.value, Types>, std::tuple_element_t<out.value, Types>>(job, threads);
  });
}

}  // namespace fastdrop
