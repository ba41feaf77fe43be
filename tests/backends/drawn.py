"""On a GPU a call skips only if it draws its own key, because the host does not know one that is given."""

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
