"""The activations and their derivatives as Triton device functions."""

import triton
import triton.language as tl


@triton.jit
def _normal_cdf(z: tl.tensor, bell: tl.tensor) -> tl.tensor:
    """Given bell = exp(-z^2 / 2). For fp32 it is the fit of csrc/activation.h, in half the instructions of tl.erf."""
    if z.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    else:
        t = 1 / (1 + 0.25 * tl.abs(z))
        series = ((-0.0918328436 * t + 0.342550102) * t - 0.268501536) * t + 0.28236228
        tail = (((series * t + 0.0243248524) * t + 0.112284175) * t + 0.0988129649) * t * bell
        cdf = tl.where(z < 0, tail, 1 - tail)
    return cdf


@triton.jit
def _gate_by_sigmoid(z: tl.tensor, grad: tl.tensor, u: tl.tensor, slope: tl.tensor) -> tl.tuple:
    """z * sigmoid(u), given du/dz. Both sigmoid(u) and 1 - sigmoid(u) come without cancellation."""
    odds = tl.exp(-tl.abs(u))
    large = 1 / (1 + odds)
    small = odds * large
    gate = tl.where(z < 0, small, large)
    return z * gate, grad * (gate + z * (large * small) * slope)


@triton.jit
def activate(z: tl.tensor, grad: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """activation(z), and grad times the slope at z. The compiler removes whichever goes unused."""
    if ACTIVATION == "relu":  # written so that NaN passes, as in torch
        grad = tl.where(z <= 0, 0, grad)
        z = tl.where(z <= 0, 0, z)
    elif ACTIVATION == "gelu":
        bell = tl.exp2(z * z * -0.7213475204444817)
        gate = _normal_cdf(z, bell)
        grad *= gate + z * bell * 0.3989422804014327
        z *= gate
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        square = z * z
        u = z * (1.5957691216057308 + 0.07135481627260025 * square)
        z, grad = _gate_by_sigmoid(z, grad, u, 1.5957691216057308 + 0.21406444881780073 * square)
    elif ACTIVATION == "silu":
        z, grad = _gate_by_sigmoid(z, grad, z, 1)
    return z, grad
