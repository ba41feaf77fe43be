// The build compiles this once for each instruction set, as FD_ISA. In one unit the kernels parse the intrinsics once,
// and share each instantiation of the matrix code.
#include "attention_backward.cpp"
#include "attention_forward.cpp"
#include "elementwise.cpp"
#include "narrow.cpp"
#include "samples.cpp"
#include "skip.cpp"
