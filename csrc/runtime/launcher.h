// What fastdrop._C does for the runtime. The two are built at different times, so they share only plain functions.
#pragma once

#include <cstdint>

namespace fastdrop {

struct Launch;

constexpr int kMostPointers = 16;

struct Launcher {
  // `key` is negative if it must be read from `key_address`. `p` counts only for a launch that left its rate open.
  // `where` is a GPU's stream, or a CPU's number of threads.
  void (*run)(const Launch* launch, const void* const* pointers, int64_t key, const void* key_address, double p,
              uintptr_t where);
  bool (*is_capturing)(uintptr_t stream);
  // What torch.randint(2**63 - 1, (1,)) gives on a GPU whose generator is in this state. It takes 4 from the offset.
  int64_t (*key_at)(uint64_t seed, uint64_t offset);
};

}  // namespace fastdrop
