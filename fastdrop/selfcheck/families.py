"""The families of kernels that a default can pick, and the calls that check each with its backend forced."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from fastdrop import functional
from fastdrop.backends.proof import OUT_OF_MEMORY, Verdict
from fastdrop.ops import biased_attention, drop_path, fusable
from fastdrop.runtime.drop import ACTIVATIONS, DTYPES, Backend
from fastdrop.runtime.key import own_key
from fastdrop.selfcheck.verifying import Call, Calls, Operands, verify

P = 0.7  # few enough terms are kept for one wrong mask bit to show in a sum
ROWS, COLUMNS = 531, 528  # no tile divides them, and a sum along either is pipelined and split
HALF = torch.float16, torch.bfloat16
SINGLE = *HALF, torch.float32
Named = dict[str, Any]  # arguments of a call


class Family(NamedTuple):
    """Kernels that are checked together, and give way together."""

    backend: Backend
    dtypes: tuple[torch.dtype, ...]
    calls: Calls
    is_elementwise: bool = False  # then they need no tensor cores, and one verdict covers all of their dtypes

    def check(self, device: torch.device, dtype: torch.dtype | None = None) -> Verdict:
        try:
            for each in (dtype,) if dtype else self.dtypes:
                verify(self.calls, self.backend, device, each)
        except Exception as error:  # a compiler or a driver can fail in any way
            is_shortage = isinstance(error, (OSError, MemoryError)) or OUT_OF_MEMORY.search(str(error))
            return Verdict(f"{type(error).__name__}: {str(error).strip()[-1000:]}", is_final=not is_shortage)
        return Verdict(None)


def _elementwise(new: Operands) -> Iterator[Call]:
    dropout = partial(functional.dropout, p=P)
    yield partial(dropout, x=new(67, 528))
    yield partial(dropout, x=new(67, 96), activation="gelu", residual=new(67, 96, dtype=torch.float32))
    yield partial(dropout, x=new(5, 33, 7), activation="relu", shared_dims=(2,))


def _prebuilt_elementwise(new: Operands) -> Iterator[Call]:
    """With nothing to compile, there is time for each variant."""
    yield from _elementwise(new)
    for activation in ACTIVATIONS:
        for shared_dims in ((), (0,), (2,)):
            yield partial(functional.dropout, x=new(5, 33, 24), p=P, activation=activation, shared_dims=shared_dims)
    # Backward makes x's gradient and the dropped tensor in one pass.
    yield partial(functional.dropout_linear, x=new(67, 96), weight=new(80, 96), p=P, activation="gelu")
    yield from _bias(new)


def _bits(new: Operands) -> Iterator[Call]:
    """What a compiled graph runs. The reference runs on the CPU."""

    def dropout(x: torch.Tensor, key: torch.Tensor | None) -> torch.Tensor:
        if x.is_cpu:
            return functional.dropout(x, P, key=key)
        return fusable.dropout(x, own_key(key, x.device), P, (), (0, 1))

    yield partial(dropout, x=new(67, 528))


def _bias(new: Operands) -> Iterator[Call]:
    """With the channels innermost, and in planes. No kernel of ours takes a 3-D convolution, so the pass follows it.

    Not with ReLU, whose slope could flip when the layer's output is rounded.
    """
    for shape, activation in (((ROWS, 8, 1, 1, 1), None), ((5, 8, 2, 4, 13), "silu")):
        layer: Named = {"weight": new(136, 8, 1, 1, 1, trained=False), "bias": new(136)}
        yield partial(functional.conv_dropout, x=new(*shape), **layer, p=P, activation=activation)


def _cpu_bias(new: Operands) -> Iterator[Call]:
    yield partial(functional.linear_dropout, x=new(ROWS, 128), weight=new(136, 128), bias=new(136), p=P)


def _norm(new: Operands) -> Iterator[Call]:
    """Several rows for each program; and one, beside float32 as under autocast."""
    for width, others in ((96, new), (1040, partial(new, dtype=torch.float32))):
        operands: Named = {
            "x": new(67, width),
            "residual": others(67, width),
            "weight": others(width),
            "bias": others(width),
        }
        yield partial(functional.dropout_add_layer_norm, **operands, normalized_shape=width, p=P)


def _before_linear(new: Operands) -> Iterator[Call]:
    yield partial(functional.dropout_linear, x=new(ROWS, COLUMNS), weight=new(16, COLUMNS), bias=new(16), p=P)


def _after_linear(new: Operands) -> Iterator[Call]:
    yield partial(functional.linear_dropout, x=new(ROWS, 16), weight=new(COLUMNS, 16), bias=new(COLUMNS), p=P)


def _lora(new: Operands, rank: int = 16, mixed: bool = False) -> Iterator[Call]:
    adapter = partial(new, dtype=torch.float32) if mixed else new
    operands: Named = {"x": new(ROWS, COLUMNS), "down": adapter(rank, COLUMNS), "up": adapter(144, rank)}
    yield partial(functional.dropout_lora, **operands, residual=new(ROWS, 144), p=P, scale=1 / 64)


def _skipping(new: Operands) -> Iterator[Call]:
    """Large enough for the rule to skip the dropped channels."""
    yield partial(functional.dropout_linear, x=new(ROWS, COLUMNS), weight=new(512, COLUMNS), p=P, shared_dims=(0,))
    layer: Named = {"weight": new(112, 64, 3, 3), "bias": new(112), "padding": 1}
    yield partial(functional.dropout_conv, x=new(6, 64, 16, 17), **layer, p=P, shared_dims=(2, 3))


def _samples(new: Operands) -> Iterator[Call]:
    """With a LayerScale beside float32, as under autocast; and long enough for a program to take several tiles."""

    def block(x: torch.Tensor, factor: torch.Tensor, gamma: torch.Tensor, key: torch.Tensor | None) -> torch.Tensor:
        rows, residual, key = drop_path.split(key, P, x)
        return drop_path.merge(key, P, drop_path.take(key, P, factor, rows) * rows.to(factor.dtype), residual, gamma, 2)

    def scaled(x: torch.Tensor, key: torch.Tensor | None) -> torch.Tensor:
        return functional.residual_drop_path(torch.neg, x, p=P, key=key)

    wide = partial(new, dtype=torch.float32)
    yield partial(block, x=wide(11, 350, 96), factor=new(11, 350, 96), gamma=wide(96))
    yield partial(scaled, x=new(37, 45))


def _attention(new: Operands) -> Iterator[Call]:
    """The small scale gives every key enough weight for its mask bit to show."""
    for mask in ({"is_causal": True}, {"attn_mask": new(37, 45, trained=False) / 4}):
        operands: Named = {"query": new(2, 3, 37, 24), "keys": new(2, 3, 45, 24), "value": new(2, 3, 45, 24)}
        yield partial(functional.scaled_dot_product_attention, **operands, **mask, dropout_p=P, scale=1 / 32)


def _flash_attention(new: Operands, width: int = 64, is_additive: bool = False) -> Iterator[Call]:
    """The loops visit enough tiles to be pipelined, and skip one. One call, as its kernels take seconds to compile."""

    def attention(key: torch.Tensor | None, bias: torch.Tensor | None = None, **named: torch.Tensor) -> torch.Tensor:
        inputs = *[named[name] for name in ("query", "keys", "value", "attn_mask")], bias
        return biased_attention.call(key, P, True, inputs, (False, 2 / width, False))

    rows, columns = torch.arange(200)[:, None], torch.arange(264)
    # Few keys in a row, so that one wrong bit shows, but for one square that needs no masking.
    shown = (((columns // 64 != 1) & ((rows + columns) % 16 == 0)) | ((rows < 64) & (columns < 64)))[None, None]
    operands: Named = {"query": new(1, 2, 200, width), "keys": new(1, 2, 264, width), "value": new(1, 2, 264, width)}
    if is_additive:
        operands["bias"] = new(1, 2, 200, 264) / 4
    yield partial(attention, **operands, attn_mask=shown.to(operands["query"].dtype).log() if is_additive else shown)


# The rule asks for these by name. "Mixed" is a float32 adapter beside a 16-bit input.
ON_GPU = {
    "CUDA elementwise": Family(Backend.NATIVE, DTYPES, _prebuilt_elementwise, is_elementwise=True),
    "Triton elementwise": Family(Backend.TRITON, DTYPES, _elementwise, is_elementwise=True),
    "bits": Family(Backend.TRITON, (torch.float32,), _bits, is_elementwise=True),
    "samples": Family(Backend.TRITON, (torch.bfloat16, torch.float32), _samples, is_elementwise=True),
    "norm": Family(Backend.TRITON, SINGLE, _norm),
    "bias": Family(Backend.TRITON, SINGLE, _bias),
    "attention": Family(Backend.TRITON, HALF, _flash_attention),
    "wide attention": Family(Backend.TRITON, HALF, partial(_flash_attention, width=128)),
    "biased attention": Family(Backend.TRITON, HALF, partial(_flash_attention, is_additive=True)),
    "wide biased attention": Family(Backend.TRITON, HALF, partial(_flash_attention, width=128, is_additive=True)),
    "dropout-Linear": Family(Backend.TRITON, HALF, _before_linear),
    "Linear-dropout": Family(Backend.TRITON, HALF, _after_linear),
    "LoRA": Family(Backend.TRITON, HALF, _lora),
    "mixed LoRA": Family(Backend.TRITON, HALF, partial(_lora, mixed=True)),
    "high-rank LoRA": Family(Backend.TRITON, HALF, partial(_lora, rank=128)),
    "mixed high-rank LoRA": Family(Backend.TRITON, HALF, partial(_lora, rank=128, mixed=True)),
}
# Only `python -m fastdrop` checks these.
ON_CPU = {
    "elementwise": Family(Backend.NATIVE, DTYPES, _prebuilt_elementwise, is_elementwise=True),
    "bias": Family(Backend.NATIVE, (torch.float32, torch.float64), _cpu_bias),
    "samples": Family(Backend.NATIVE, SINGLE, _samples, is_elementwise=True),
    "narrow Linear": Family(Backend.NATIVE, DTYPES, _before_linear),
    "LoRA": Family(Backend.NATIVE, DTYPES, _lora),
    "mixed LoRA": Family(Backend.NATIVE, HALF, partial(_lora, mixed=True)),
    "skipping": Family(Backend.NATIVE, (torch.float32, torch.float64), _skipping),
    "attention": Family(Backend.NATIVE, DTYPES, _attention),
}
