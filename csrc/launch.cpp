// The driver is opened at run time, so that this builds with no CUDA toolkit and loads with no GPU.
#include "launch.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "philox.h"

namespace fastdrop {
namespace {

void* find(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = driver ? dlsym(driver, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("NVIDIA's driver is missing, or lacks ") + name);
  return symbol;
}

template <class... Arguments>
struct DriverCall {
  const char* name;
  int (*function)(Arguments...) = reinterpret_cast<int (*)(Arguments...)>(find(name));

  void operator()(Arguments... arguments) const {
    const int error = function(arguments...);
    if (!error) return;
    const char* text = nullptr;
    DriverCall<int, const char**>{"cuGetErrorString"}.function(error, &text);
    throw std::runtime_error(std::string(name) + " failed: " + (text ? text : "unknown error"));
  }
};

struct Driver {
  using U = unsigned;
  DriverCall<int*> current_device{"cuCtxGetDevice"};
  DriverCall<void**> get_context{"cuCtxGetCurrent"};
  DriverCall<void*> set_context{"cuCtxSetCurrent"};
  DriverCall<void**, int> primary_context{"cuDevicePrimaryCtxRetain"};
  DriverCall<void**, const void*> load{"cuModuleLoadData"};
  DriverCall<uintptr_t*, void*, const char*> get_function{"cuModuleGetFunction"};
  DriverCall<uintptr_t, int, int> set_attribute{"cuFuncSetAttribute"};
  DriverCall<uintptr_t, int*> is_capturing{"cuStreamIsCapturing"};
  DriverCall<uintptr_t, U, U, U, U, U, U, U, uintptr_t, void**, void**> launch{"cuLaunchKernel"};
};

const Driver& driver() {
  static const Driver the;
  return the;
}

// Unlike CUDA's runtime, the driver gives a new thread no context. The runtime takes that for device 0, so only that
// device's context may stay behind.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    int current = -1;
    if (driver().current_device.function(&current) == 0 && current == device) return;
    void* context;
    driver().get_context(&previous_);
    driver().primary_context(&context, device);
    driver().set_context(context);
    restores_ = previous_ || device != 0;
  }
  ~OnDevice() {
    if (restores_) driver().set_context.function(previous_);
  }

 private:
  void* previous_ = nullptr;
  bool restores_ = false;
};

// OpenMP's threads do not survive a fork, and the child would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// As `threshold` and `scale` in fastdrop/runtime/drop.py.
void set_rate(uint64_t* words, RateWords at, double p) {
  if (at.threshold < 0 || words[at.threshold] != RateWords::kAtCall) return;
  words[at.threshold] = uint64_t(p * 0x1p48 + 0.5);
  double scale;
  std::memcpy(&scale, words + at.scale, sizeof scale);
  scale *= p < 1 ? 1 / (1 - p) : 0;
  std::memcpy(words + at.scale, &scale, sizeof scale);
}

void run(const Launch* launch, const void* const* pointers, int64_t key, const void* key_address, double p, uintptr_t where) {
  uint64_t words[kMostWords];
  std::copy(launch->words.begin(), launch->words.end(), words);
  words[0] = key, words[1] = reinterpret_cast<uintptr_t>(key_address);
  for (int i = 0; i < launch->pointers; ++i) words[2 + i] = reinterpret_cast<uintptr_t>(pointers[i]);
  set_rate(words, launch->rate, p);
  if (launch->on_host) return launch->on_host(words, forked ? 1 : int(where));
  if (launch->blocks == 0) return;  // as Triton's launcher does; the driver would refuse

  void* parameters[kMostWords];
  for (size_t i = 0; i < launch->parameters.size(); ++i) parameters[i] = words + launch->parameters[i];
  const OnDevice guard(launch->device);
  driver().launch(launch->function, launch->blocks, 1, 1, launch->threads, 1, 1, launch->shared, where, parameters, nullptr);
}

// The default stream cannot be captured. An error counts as a capture, whose key is right in any case.
bool is_capturing(uintptr_t stream) {
  int status = 0;
  return stream && (driver().is_capturing.function(stream, &status) || status);
}

int64_t key_at(uint64_t seed, uint64_t offset) {
  uint32_t counter[1][4] = {{uint32_t(offset / 4), uint32_t(offset / 4 >> 32), 0, 0}};
  philox<ScalarWords>(counter, split_key(seed));
  return (uint64_t(counter[0][0]) << 32 | counter[0][1]) % INT64_MAX;
}

}  // namespace

Module::Module(const void* image, int device) : device(device) {
  const OnDevice guard(device);
  driver().load(&handle, image);
}

uintptr_t Module::function(const char* name, unsigned shared) const {
  constexpr int kMostDynamicShared = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
  const OnDevice guard(device);
  uintptr_t function;
  driver().get_function(&function, handle, name);
  if (shared > 48 * 1024) driver().set_attribute(function, kMostDynamicShared, shared);
  return function;
}

const Launcher kLauncher = {run, is_capturing, key_at};

}  // namespace fastdrop
