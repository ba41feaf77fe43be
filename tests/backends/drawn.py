"""A call that draws its own key takes another way to the kernel than one that is given a key."""

import oracle
import torch

import fastdrop


def leave_keys_to_the_op(monkeypatch):
    """`new_key` then only foretells a key, and `check` lets the op draw it."""
    new_key, call = fastdrop.new_key, oracle.call

    def foretell(device):
        with torch.random.fork_rng():
            return new_key(device)

    monkeypatch.setattr(fastdrop, "new_key", foretell)
    monkeypatch.setattr(oracle, "call", lambda op, tensors, key, **options: call(op, tensors, **options))
