"""The options of the Triton attention kernels, for tests on a GPU, under the interpreter and on the simulator."""

import torch
from attention_oracle import LAYOUTS, check, operands

QUERIES, KEYS = 130, 203  # several tiles each way, and a ragged last one


def _lengths(batch, keys):
    return torch.arange(keys) < torch.linspace(keys // 4, keys, batch).view(-1, 1, 1, 1)


def _offsets(queries, keys):
    return torch.arange(queries)[:, None] - torch.arange(keys)


def _additive(shown, dtype, hidden):
    return torch.zeros(shown.shape, dtype=dtype).masked_fill(~shown, hidden)


def _with_hidden_rows(batch, queries, keys):
    return _lengths(batch, keys) & _lengths(batch, queries).mT


def _learned(dtype, *shape):
    return torch.randn(shape).to(dtype).requires_grad_()


def _like_t5(batch, heads, queries, keys, dtype):
    bias = torch.randn(batch, heads, queries, keys).to(dtype)
    return bias.masked_fill(~_lengths(batch, keys), torch.finfo(dtype).min).requires_grad_()


# Each takes the batch, the heads, the queries, the keys and the dtype.
MASKS = {
    "none": lambda *_: None,
    "causal": lambda *_: None,
    "padding": lambda b, h, q, k, dtype: _lengths(b, k).expand(b, 1, q, k).contiguous(),
    "padding_row": lambda b, h, q, k, dtype: _lengths(b, k),
    "hidden_rows": lambda b, h, q, k, dtype: _with_hidden_rows(b, q, k),
    "rows_only": lambda b, h, q, k, dtype: _lengths(b, q).mT,
    "window": lambda b, h, q, k, dtype: _offsets(q, k).abs() < 9,
    "gap": lambda b, h, q, k, dtype: (torch.arange(k) // 64 != 1).expand(b, h, q, k),
    "random": lambda b, h, q, k, dtype: (torch.rand(b, h, k, q) < 0.7).mT,
    "minus_infinity": lambda b, h, q, k, dtype: _additive(_with_hidden_rows(b, q, k), dtype, -torch.inf),
    "lowest": lambda b, h, q, k, dtype: _additive(_lengths(b, k), dtype, torch.finfo(dtype).min),
    "lowest_rows": lambda b, h, q, k, dtype: _additive(_with_hidden_rows(b, q, k), torch.float32, -3e38),
    "learned": lambda b, h, q, k, dtype: _learned(dtype, 1, h, q, k),
    "learned_row": lambda b, h, q, k, dtype: _learned(dtype, k),
    "learned_and_padded": _like_t5,
}
SHAPES = {
    "usual": {},
    "aligned": {"queries": 128, "keys": 192},
    "grouped": {"heads": (4, 2), "queries": 70},
    "one_query": {"queries": 1},
    "few_keys": {"keys": 5, "batch": 2},
    "narrow": {"widths": (20, 7)},
    "wide": {"widths": (128, 128), "queries": 70},
    "unequal_widths": {"widths": (80, 32)},
}


def on(device, layout=None):
    """For `check`, whose oracle stays on the CPU."""

    def wrap(function):
        def moved(**tensors):
            tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
            if layout:
                tensors |= {name: LAYOUTS[layout](tensors[name]) for name in ("query", "keys", "value")}
            return function(**tensors).cpu()

        return moved

    return wrap


def case(dtype, mask, **sizes):
    """The tensors and the options."""
    tensors = operands(dtype, **{"queries": QUERIES, "keys": KEYS, "widths": (64, 64)} | sizes)
    (batch, heads, queries, _), (_, shared_heads, keys, _) = tensors["query"].shape, tensors["keys"].shape
    if (attn_mask := MASKS[mask](batch, heads, queries, keys, dtype)) is not None:
        tensors["attn_mask"] = attn_mask
    return tensors, {"is_causal": mask == "causal", "enable_gqa": heads != shared_heads}


def check_case(device, dtype, mask, layout=None, **sizes):
    tensors, options = case(dtype, mask, **sizes)
    return check(tensors, wrap=on(device, layout), **options)
