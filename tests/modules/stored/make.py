"""Wrote the files beside it, with fastdrop at commit 3c2c495 and torch 2.11. Newer code must not write them again."""

import pickle
from pathlib import Path

import torch
from torch import nn

import fastdrop

P = 0.25


def steps():
    return nn.Linear(4, 6), nn.GELU(), nn.Dropout(P), nn.Linear(6, 4), nn.Dropout1d(P)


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
}
x, key = torch.randn(3, 4, 4), fastdrop.new_key("cpu")
in_eval = {name: model.eval()(x).detach() for name, model in models.items()}
masks = {dims: fastdrop.keep_mask(torch.empty(5, 7, 9), P, key, dims) for dims in [(), (1,)]}
stored = {"models": {name: model.train() for name, model in models.items()}, "x": x, "in_eval": in_eval}
stored |= {"key": key, "masks": masks}
torch.save(stored, Path(__file__).with_name("models.pt"))
Path(__file__).with_name("models.pickle").write_bytes(pickle.dumps(stored))
