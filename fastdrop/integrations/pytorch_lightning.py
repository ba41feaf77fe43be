"""For the Trainer of `pytorch_lightning`."""

from pytorch_lightning import Callback

from fastdrop.integrations._lightning import Hooks

__all__ = ["FastdropCallback"]


class FastdropCallback(Hooks, Callback):
    """Enables fastdrop and converts the model in every rank when `fit` starts. Both outlast the training."""
