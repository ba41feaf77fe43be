// An activation chosen at run time.
#pragma once

#include "../../activation.h"
#include "vectors.h"

namespace fastdrop {
namespace {

// One copy serves every dtype and loop: few calls have an activation, and its arithmetic hides the call.
template <class A>
FD_NOINLINE Vector<A> activated(Activation activation, Vector<A> value, Vector<A> grad, bool gives_grad) {
  with_activation(activation, [&](auto tag) { activate<tag.value, Math<A>>(value, grad); });
  return gives_grad ? grad : value;
}

}  // namespace
}  // namespace fastdrop
