// The activations and their derivatives, for the CPU and CUDA kernels.
// V is a scalar or a SIMD vector of Math::Scalar; Math supplies exp2, reciprocal and abs for it.
#pragma once

#include "job.h"

namespace fastdrop {

// P(Z > a) for a standard normal Z and a >= 0, given bell = exp(-a^2 / 2), which GELU's slope needs too.
template <class Math, class V>
FD_INLINE V normal_tail(V a, V bell) {
  if constexpr (std::is_same_v<typename Math::Scalar, double>) {
    // A Chebyshev fit in 2t - 1, as exact as a double until the bell underflows.
    constexpr double kSeries[] = {
        1.701003481319358e-10, -5.994394760592881e-10, -4.654541075157212e-10, 4.802002863405721e-09,
        -3.2900024794482886e-09, -2.120851790025953e-08, 3.865723750909575e-08, 6.784174433857447e-08,
        -2.553025583353384e-07, -1.5737506818764448e-07, 1.479994700634179e-06, 1.7915367719997935e-07,
        -8.786154872238791e-06, -4.770628282933908e-07, 5.777373030323703e-05, 3.3336078030158785e-05,
        -0.00040770461396346465, -0.0008699230918592536, 0.0018850472416523413, 0.015099143722735398,
        0.046630464489915216, 0.0967843501855536, 0.15197416049297302, 0.18882128260393788};
    const V t = Math::reciprocal(1.0 + 0.25 * a), u = 2.0 * t - 1.0;
    V sum{};
    FD_UNROLL
    for (int i = 0; i < 24; ++i) sum = sum * u + kSeries[i];
    return sum * t * bell;
  } else {
    // A minimax fit in t: absolute error under 4e-9, relative error under 4e-5 up to a = 12.
    const V t = Math::reciprocal(1.0f + 0.25f * a);
    V sum = -0.0918328436f * t + 0.342550102f;
    sum = sum * t - 0.268501536f;
    sum = sum * t + 0.28236228f;
    sum = sum * t + 0.0243248524f;
    sum = sum * t + 0.112284175f;
    sum = sum * t + 0.0988129649f;
    return sum * t * bell;
  }
}

// z * sigmoid(u), given u in base 2 and du/dz. Both sigmoid(u) and 1 - sigmoid(u) come without cancellation.
template <class Math, class V>
FD_INLINE void gate_by_sigmoid(V& z, V& grad, V exponent, V slope) {
  using S = typename Math::Scalar;
  const V odds = Math::exp2(-Math::abs(exponent));
  const V large = Math::reciprocal(S(1) + odds), small = odds * large;
  const V gate = z < S(0) ? small : large;
  grad *= gate + z * (large * small) * slope;
  z *= gate;
}

// Replaces z with activation(z), and multiplies grad by the slope at z.
template <Activation kActivation, class Math, class V>
FD_INLINE void activate(V& z, V& grad) {
  using S = typename Math::Scalar;
  constexpr double kLog2e = 1.4426950408889634;
  if constexpr (kActivation == Activation::relu) {
    // Written so that NaN passes, as in torch.
    grad = z <= S(0) ? V{} : grad;
    z = z <= S(0) ? V{} : z;
  } else if constexpr (kActivation == Activation::gelu) {
    const V bell = Math::exp2(z * z * S(-0.5 * kLog2e));
    const V tail = normal_tail<Math>(Math::abs(z), bell);
    const V gate = z < S(0) ? tail : S(1) - tail;
    grad *= gate + z * bell * S(0.3989422804014327);
    z *= gate;
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
    const V square = z * z;
    gate_by_sigmoid<Math>(z, grad, z * (S(kLog2e * kLinear) + S(kLog2e * kCubic) * square),
                          S(kLinear) + S(3 * kCubic) * square);
  } else if constexpr (kActivation == Activation::silu) {
    gate_by_sigmoid<Math>(z, grad, z * S(kLog2e), V{} + S(1));
  }
}

template <Activation kActivation>
using ActivationTag = std::integral_constant<Activation, kActivation>;

// Calls f with the activation as a compile-time constant.
template <class F>
FD_INLINE void with_activation(Activation activation, F f) {
  switch (activation) {
    case Activation::none: return f(ActivationTag<Activation::none>{});
    case Activation::relu: return f(ActivationTag<Activation::relu>{});
    case Activation::gelu: return f(ActivationTag<Activation::gelu>{});
    case Activation::gelu_tanh: return f(ActivationTag<Activation::gelu_tanh>{});
    case Activation::silu: return f(ActivationTag<Activation::silu>{});
  }
}

}  // namespace fastdrop
