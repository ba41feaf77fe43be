"""Tiny models for Lightning's trainers."""

from unittest import mock

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from fastdrop import functional
from fastdrop.integrations.lightning import FastdropCallback

LINE = "fastdrop: enabled; converted 1 Sequential and 1 dropout module with p > 0"
ARGUMENTS = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_epochs": 2,
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 4))


class Steps:
    """A model that exists only from configure_model on."""

    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = network()

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        return DataLoader(torch.randn(8, 4, generator=generator), batch_size=4, generator=generator)

    def training_step(self, x):
        return (self.net(x) - x).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    # Lightning does not store the generator, so even a stock run needs these two to resume exactly.
    def on_save_checkpoint(self, checkpoint):
        checkpoint["generator"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        self.generator = checkpoint["generator"]

    def on_train_epoch_start(self):
        if "generator" in vars(self):
            torch.set_rng_state(vars(self).pop("generator"))


class Model(Steps, lightning.LightningModule):
    pass


class Wrapper(Steps, lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.save_hyperparameters()
        self.net = net


def spy():
    return mock.patch.object(functional, "dropout_linear", wraps=functional.dropout_linear)


def trainer(ours=True, **arguments):
    return lightning.Trainer(**ARGUMENTS | arguments, callbacks=[FastdropCallback()] * ours)
