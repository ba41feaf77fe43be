"""Trains a small MLP-Mixer on digits with the usual drop path and with fastdrop's, and plots error against time."""

import argparse
import itertools
import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastdrop
from examples import digits
from examples.digits import DEVICE, Data
from examples.mnist import count
from examples.training import evaluate, shuffled, train_epoch

PATCH, TOKENS, WIDTH, BLOCKS = 7, 16, 64, 4
Curve = list[tuple[float, float]]  # after each epoch: the seconds of training so far, and the test error


class UsualDropPath(nn.Module):
    """Computes the branch for every sample, and then zeroes some."""

    def __init__(self, branch: nn.Module, p: float) -> None:
        super().__init__()
        self.branch, self.p = branch, p

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) * nn.functional.dropout(x.new_ones(len(x), 1, 1), self.p, self.training)


class Transpose(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mT.contiguous()


VARIANTS = {"stock": UsualDropPath, "fastdrop": fastdrop.ResidualDropPath}


def _mlp(width: int) -> list[nn.Module]:
    return [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]


def mixer(residual: type[nn.Module], p: float) -> nn.Module:
    layers = [nn.Conv2d(1, WIDTH, PATCH, PATCH), nn.Flatten(2), Transpose()]
    for _ in range(BLOCKS):
        layers.append(residual(nn.Sequential(nn.LayerNorm(WIDTH), Transpose(), *_mlp(TOKENS), Transpose()), p))
        layers.append(residual(nn.Sequential(nn.LayerNorm(WIDTH), *_mlp(WIDTH)), p))
    return nn.Sequential(*layers, nn.LayerNorm(WIDTH), nn.Flatten(), nn.Linear(TOKENS * WIDTH, 10)).to(DEVICE)


def study(seed: int, train: Data, test: Data, epochs: int, p: float) -> dict[str, Curve]:
    """The variants start from the same weights, see the same batches, and take turns, so that drift hits both alike."""
    runs, curves = {}, {name: [] for name in VARIANTS}
    for name, residual in VARIANTS.items():
        torch.manual_seed(seed)
        model = mixer(residual, p)
        runs[name] = model, torch.optim.AdamW(model.parameters(), fused=True)
    for epoch in range(epochs):
        batches = shuffled(train)
        for name, (model, optimizer) in runs.items():
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - epoch / epochs)
            seconds = train_epoch(model, optimizer, train, batches) * len(batches)
            curves[name].append((seconds + (curves[name][-1][0] if epoch else 0), evaluate(model, test)[1]))
    return curves


def plot(results: list[dict[str, Curve]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (seed, curves), (colour, name) in itertools.product(enumerate(results), enumerate(VARIANTS)):
        seconds, errors = zip(*curves[name], strict=True)
        axes.plot(seconds, [100 * e for e in errors], f"C{colour}", linewidth=1, label=None if seed else name)
    axes.set(title="A line for each seed", xlabel="seconds of training", ylabel="test error, %", xlim=0, ylim=(0, 14))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST-format files, gzipped or not")
    parser.add_argument("--p", type=float, default=0.45, help="drop rate of every branch")
    parser.add_argument("--epochs", type=count, default=10, help="of each run")
    parser.add_argument("--seeds", type=count, default=5, help="runs of each variant")
    parser.add_argument("--plot", type=Path, default=Path("build/depth.png"), help="where the curves go")
    options = parser.parse_args(arguments)
    if not 0 <= options.p <= 1:
        parser.error("--p must be between 0 and 1")
    try:
        train, test = digits.load(options.data)
    except ValueError as error:
        parser.error(str(error))

    results = [study(seed, train, test, options.epochs, options.p) for seed in range(options.seeds)]
    for name in VARIANTS:
        seconds, errors = zip(*[curves[name][-1] for curves in results], strict=True)
        spread = f"{statistics.mean(errors):.2%}, {min(errors):.1%} to {max(errors):.1%}"
        print(f"{name:<9} test error {spread}; {statistics.median(seconds):.1f} s")
    plot(results, options.plot)
    print(f"curves: {options.plot}")


if __name__ == "__main__":
    main()
