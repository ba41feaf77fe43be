// The host's side of elementwise.cu: its machine code, the choice of a kernel, and a run with no GPU.
#define FD_COMPACT  // only tests run the kernels here

#include "../kernels.h"
#include "thread.cuh"

// cuobjdump looks in this section.
asm(".pushsection .nv_fatbin, \"a\"\n.balign 16\nfastdrop_fatbin:\n.incbin \"elementwise.fatbin\"\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const char fastdrop_fatbin[];

namespace fastdrop::cuda {

const void* image() { return fastdrop_fatbin; }

Choice choose(const Job& job) {
  Choice choice;
  with_kernel(job, [&](auto in, auto out, auto kind) {
    constexpr uint64_t kTile = Body<in.value, out.value, kind.value>::kTile;
    std::string name = "_Z20fastdrop_elementwiseI";
    for (const int number : {in.value, out.value, kind.value}) name += "Li" + std::to_string(number) + "E";
    choice = {name + "EvN8fastdrop3JobE", (job.settings.size + kTile - 1) / kTile, kThreads};
  });
  return choice;
}

void elementwise_on_host(const void* block, int) {
  Job job;
  memcpy(&job, block, sizeof job);
  with_kernel(job, [&, blocks = choose(job).blocks](auto in, auto out, auto kind) {
    for (uint64_t index = 0; index < blocks; ++index) {
      for (int thread = 0; thread < kThreads; ++thread) Body<in.value, out.value, kind.value>::run(job, index, thread);
    }
  });
}

}  // namespace fastdrop::cuda
