// Working memory that outlives a call, so that the next one neither allocates nor faults pages in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

namespace fastdrop {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kRetainedBytes = 32 << 20;  // for each part; a call that needs more is long enough to allocate

// Hands out one part's buffers, uninitialised. Every part lays its own out alike, `pitch` bytes after the last part's.
struct Carver {
  uintptr_t next = 0;
  size_t pitch = 0;

  template <class T>
  T* take(int64_t count) {
    T* const buffer = reinterpret_cast<T*>(next);
    next += (count * sizeof(T) + kCacheLine - 1) / kCacheLine * kCacheLine;
    return buffer;
  }
};

// The calling thread owns all parts' memory, so a failure to allocate is thrown outside any parallel region.
class Scratch {
 public:
  // carve(Carver&) takes one part's buffers, and must not touch them. All parts see the same `shared_bytes`.
  template <class Carve>
  Scratch(int parts, Carve carve, size_t shared_bytes = 0) : store_(thread_store()), parts_(parts) {
    Carver measure;
    carve(measure);
    pitch_ = measure.next;
    size_ = parts * pitch_ + shared_bytes;
    if (store_.size >= size_) return;
    store_.release();
    store_.data = operator new(size_, std::align_val_t(kCacheLine));
    store_.size = size_;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (size_ > parts_ * kRetainedBytes) store_.release();
  }

  Carver carver(int part) const { return {reinterpret_cast<uintptr_t>(store_.data) + part * pitch_, pitch_}; }

  void* shared() const { return static_cast<char*>(store_.data) + parts_ * pitch_; }

 private:
  struct Store {
    void* data = nullptr;
    size_t size = 0;

    void release() {
      operator delete(data, std::align_val_t(kCacheLine));
      data = nullptr;
      size = 0;
    }
    ~Store() { release(); }
  };

  static Store& thread_store() {
    thread_local Store store;
    return store;
  }

  Store& store_;
  const int parts_;
  size_t pitch_, size_;
};

}  // namespace
}  // namespace fastdrop
