"""The copy of its input that a forward kernel writes for backward."""

import torch

import fastdrop
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.library import Linear
from fastdrop.runtime.operands import Branch

MARGIN = 64  # bytes on each side of the copy, which must stay as they were


def _check(run, x):
    """run(x, copy) gives the results, and they may not depend on whether there is a copy."""
    x[0, :1].view(torch.uint8).fill_(255)  # a NaN whose payload a cast would lose
    memory = torch.full((x.nbytes + 2 * MARGIN,), 7, dtype=torch.uint8, device=x.device)
    expected = memory.clone()
    expected[MARGIN:-MARGIN] = x.view(torch.uint8).flatten()
    results = run(x, memory[MARGIN:-MARGIN].view(x.dtype).view_as(x))
    assert torch.equal(memory, expected)
    torch.testing.assert_close(results, run(x, None), rtol=0, atol=0, equal_nan=True)


def check_linear(kernels, device, source, dtype, shape, outputs, activation=None):
    key, weight = fastdrop.new_key(device), torch.randn(outputs, shape[1], device=device).to(dtype)

    def run(x, copy):
        out = weight.new_empty(shape[0], outputs)
        kernels.dropout_layer(Drop(0.3, activation, (), (0, 1)), Linear(), key, x, weight, None, out, copy)
        return out

    _check(run, torch.randn(shape, device=device).to(source))


def check_lora(kernels, device, dtype, adapter, shape, rank):
    key, branch = fastdrop.new_key(device), Branch(Drop(0.3, None, (), (0, 1)), 2.0, dtype, adapter)
    down, up = (torch.randn(size, device=device).to(adapter) for size in ((rank, shape[1]), (48, rank)))

    def run(x, copy):
        low, out = down.new_empty(shape[0], rank), x.new_empty(shape[0], 48)
        kernels.lora(branch, key, (x, down, up, None, None), low, out, copy)
        return low, out

    _check(run, torch.randn(shape, device=device).to(dtype))
