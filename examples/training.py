"""The networks and the training loop that the examples share."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.digits import Data


def dense(p_input: float = 0.2, p_hidden: float = 0.5) -> list[nn.Module]:
    return [
        *(nn.Flatten(), nn.Dropout(p_input)),
        *(nn.Linear(784, 1024), nn.ReLU(), nn.Dropout(p_hidden)),
        *(nn.Linear(1024, 1024), nn.ReLU(), nn.Dropout(p_hidden)),
        nn.Linear(1024, 10),
    ]


def cnn(p_input: float = 0.2, p_hidden: float = 0.5) -> list[nn.Module]:
    """Feature maps are dropped at the input's rate."""
    return [
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(p_input)),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.Flatten(), nn.ReLU(), nn.Dropout(p_input)),
        *(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(p_hidden)),
        nn.Linear(256, 10),
    ]


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Data, batches: list[Tensor], loss=F.cross_entropy
) -> float:
    """Returns the seconds that a step took."""
    (x, y), start = data, time.perf_counter()
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
    torch.get_device_module(x.device).synchronize()
    return (time.perf_counter() - start) / len(batches)


def shuffled(data: Data, batch_size: int = 100) -> list[Tensor]:
    return list(torch.randperm(len(data[0]), device=data[0].device).split(batch_size))


@torch.no_grad()
def evaluate(model: nn.Module, data: Data) -> tuple[float, float]:
    """The loss and the error rate, with dropout off."""
    logits = torch.cat([model.eval()(x) for x in data[0].split(500)])
    return F.cross_entropy(logits, data[1]).item(), (logits.argmax(1) != data[1]).float().mean().item()
