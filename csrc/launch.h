// One kernel launch with everything decided but the key and the addresses, on a CPU or through CUDA's driver.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/launcher.h"

namespace fastdrop {

using HostKernel = void (*)(const void* block, int threads);

// Machine code that is loaded on one GPU.
struct Module {
  Module(const void* image, int device);
  // `shared` is the bytes of dynamic shared memory that its launches take.
  uintptr_t function(const char* name, unsigned shared) const;

  int device;
  void* handle;
};

// Which words of a launch hold p * 2^48, and a double that has 1 / (1 - p) as a factor.
struct RateWords {
  // A launch with this threshold takes its rate from each call, and its double holds only the other factors.
  static constexpr uint64_t kAtCall = uint64_t(1) << 62;
  int threshold = -1, scale = -1;
};

// The arguments are 64-bit words: the key's value, its address, `pointers` addresses, and then constants.
struct Launch {
  std::vector<uint64_t> words;
  int pointers;
  RateWords rate;
  HostKernel on_host = nullptr;  // it takes all the words as one struct

  int device = 0;
  uintptr_t function = 0;
  unsigned blocks = 0, threads = 0, shared = 0;
  std::vector<int> parameters;  // the word at which each of the function's parameters starts
};

constexpr size_t kMostWords = 128;

extern const Launcher kLauncher;

}  // namespace fastdrop
