"""For the Trainer of `lightning.pytorch`."""

from lightning.pytorch import Callback

from fastdrop.integrations._lightning import Hooks

__all__ = ["FastdropCallback"]


class FastdropCallback(Hooks, Callback):
    """Enables fastdrop and converts the model in every rank when `fit` starts. Both outlast the training."""
