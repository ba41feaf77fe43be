"""Wrote `format_2.pt` and `format_2.pickle`, with fastdrop at commit 21c7cc0, torch 2.11 and Python 3.12.

Newer code must not write them again.
"""

import pickle
from pathlib import Path

import torch
from torch import nn

import fastdrop
from fastdrop.functional import scaled_dot_product_attention

P, SEED = 0.25, 1


def steps():
    return nn.Linear(4, 6), nn.GELU(), nn.Dropout(P), nn.Linear(6, 4), nn.Dropout1d(P)


def in_training(model):
    torch.manual_seed(SEED)
    return model.train()(x).detach()


torch.manual_seed(0)
models = {
    "modules": nn.Sequential(
        fastdrop.Dropout(P, shared_dims=(1,)),
        fastdrop.DropoutLinear(4, 4, p=P),
        fastdrop.ConvDropout1d(4, 4, 3, padding=1, padding_mode="reflect", p=P, channelwise=True),
        fastdrop.Dropout1d(P),
        fastdrop.DropoutConv1d(4, 4, 1, p=P),
        fastdrop.LinearDropout(4, 4, p=P),
    ),
    "sequential": fastdrop.Sequential(*steps()),
    "converted_sequential": fastdrop.convert(nn.Sequential(*steps())),
    "converted_layer": fastdrop.convert(nn.TransformerEncoderLayer(4, 2, 6, P, batch_first=True)),
    "converted_dropout": fastdrop.convert(nn.Dropout(P)),
    "converted_channel_dropout": fastdrop.convert(nn.Dropout1d(P)),
}
models["converted_layer"].self_attn.dropout = 0.0  # that mask is torch's
x, key = torch.randn(3, 4, 4), fastdrop.new_key("cpu")
stored = {"models": models, "x": x, "key": key, "seed": SEED}
stored["masks"] = {dims: fastdrop.keep_mask(torch.empty(5, 7, 9), P, key, dims) for dims in [(), (1,)]}
stored["qkv"] = torch.randn(2, 3, 5, 4), torch.randn(2, 3, 11, 4), torch.randn(2, 3, 11, 4)
stored["attended"] = scaled_dot_product_attention(*stored["qkv"], dropout_p=P, key=key)
stored["in_eval"] = {name: model.eval()(x).detach() for name, model in models.items()}
stored["in_training"] = {name: in_training(model) for name, model in models.items()}
torch.save(stored, Path(__file__).with_name("format_2.pt"))
Path(__file__).with_name("format_2.pickle").write_bytes(pickle.dumps(stored))
