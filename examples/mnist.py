"""Watch a dense network and a CNN overfit, and compare weight decay, nn.Dropout and fastdrop as cures."""

import argparse
import copy
import statistics
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import fastdrop
from benchmarks.measure import kept_bytes
from examples import digits
from examples.training import cnn, dense, evaluate, shuffled, train_epoch

NETWORKS = {"dense": dense, "cnn": cnn}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.2),
    "momentum": partial(torch.optim.SGD, lr=0.03, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=1e-3),
}


def build(variant: str, layers: list[nn.Module]) -> nn.Module:
    if variant == "nn.Dropout":
        return nn.Sequential(*layers)
    if variant == "fastdrop":
        return fastdrop.Sequential(*layers)  # the one line that changes
    if variant == "batch-wide":  # one mask for the whole batch, so that dropped neurons need no arithmetic
        share = partial(fastdrop.Dropout, shared_dims=(0,))
        return fastdrop.Sequential(*(share(layer.p) if isinstance(layer, nn.Dropout) else layer for layer in layers))
    return nn.Sequential(*(layer for layer in layers if not isinstance(layer, nn.Dropout)))


@dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    seconds: list[float] = field(default_factory=list)
    train_loss: list[float] = field(default_factory=list)
    test_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best: nn.Module | None = None


def study(
    network: str, seed: int, train: digits.Data, test: digits.Data, options: argparse.Namespace
) -> dict[str, Run]:
    runs = {}
    for variant in ["no dropout", "L2", "nn.Dropout", "fastdrop", *["batch-wide"] * options.batch_wide]:
        torch.manual_seed(seed)
        model = build(variant, NETWORKS[network](options.p_input, options.p_hidden)).to(digits.DEVICE)
        decay = options.weight_decay if variant == "L2" else 0
        runs[variant] = Run(model, OPTIMIZERS[options.optimizer](model.parameters(), weight_decay=decay, fused=True))
    if options.patience:
        held = torch.randperm(len(train[0]), device=digits.DEVICE).tensor_split([len(train[0]) // 10])
        validation, train = ((train[0][part], train[1][part]) for part in held)
    active = list(runs.values())
    # The variants take turns on the same batches, so that a busy machine slows them alike.
    for epoch in trange(options.epochs, desc=f"{network} on {digits.DEVICE}, seed {seed}", unit="epoch"):
        batches = shuffled(train, options.batch_size)
        for run in list(active):
            run.seconds.append(train_epoch(run.model, run.optimizer, train, batches))
            run.train_loss.append(evaluate(run.model, (train[0][:1000], train[1][:1000]))[0])
            run.test_loss.append(evaluate(run.model, test)[0])
            if options.patience:
                run.validation_loss.append(evaluate(run.model, validation)[0])
                waited = epoch - run.validation_loss.index(min(run.validation_loss))
                run.best = run.best if waited else copy.deepcopy(run.model)
                active = [other for other in active if other is not run or waited < options.patience]
    return runs


def summary(runs: list[Run], test: digits.Data, batch_size: int) -> str:
    """One variant over all seeds."""
    losses, errors = zip(*(evaluate(run.best or run.model, test) for run in runs), strict=True)
    model, seconds = runs[0].model.train(), statistics.median(s for run in runs for s in run.seconds)
    kept = kept_bytes(lambda: model(test[0][:batch_size].clone()), model.parameters())
    spread = f"{min(errors):.1%} to {max(errors):.1%}" if len(runs) > 1 else f"{errors[0]:.1%}"
    quality = f"{1 - statistics.mean(errors):>9.2%}{spread:>15}{statistics.mean(losses):>11.3f}"
    return f"{quality}{seconds * 1e3:>9.2f}{kept / 1024:>10.0f}"


def plot(results: dict[str, list[dict[str, Run]]], path: Path) -> None:
    figure = Figure(figsize=(5 * len(results), 4), layout="constrained")
    for axes, (network, seeds) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for variant, run in seeds[0].items():
            epochs = range(1, len(run.test_loss) + 1)
            (line,) = axes.plot(epochs, run.test_loss, label=variant)
            axes.plot(epochs, run.train_loss, ":", color=line.get_color())
        axes.set(title=f"{network}: test loss, and training loss dotted", xlabel="epoch", ylim=(0, 0.5))
        axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST-format files, gzipped or not")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS), help="which to train")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="momentum", help="from torch.optim")
    parser.add_argument("--epochs", type=count, default=25, help="at most")
    parser.add_argument("--batch-size", type=count, default=100, help="images in a step")
    parser.add_argument("--p-input", type=float, default=0.2, help="drop rate of pixels and feature maps")
    parser.add_argument("--p-hidden", type=float, default=0.5, help="drop rate of hidden dense layers")
    parser.add_argument("--weight-decay", type=float, default=1e-3, help="of the L2 variant")
    parser.add_argument("--patience", type=count, help="stop after this many epochs with no gain on a held-out tenth")
    parser.add_argument("--batch-wide", action="store_true", help="add a variant with one mask for each batch")
    parser.add_argument("--seeds", type=count, default=1, help="runs of each variant")
    parser.add_argument("--plot", type=Path, default=Path("build/curves.png"), help="the first seed's curves")
    options = parser.parse_args(arguments)
    if not (0 <= options.p_input <= 1 and 0 <= options.p_hidden <= 1):
        parser.error("--p-input and --p-hidden must be between 0 and 1")
    try:
        train, test = digits.load(options.data)
    except ValueError as error:
        parser.error(str(error))

    results = {
        net: [study(net, seed, train, test, options) for seed in range(options.seeds)] for net in options.networks
    }
    print(
        f"{'network':<9}{'variant':<12}{'accuracy':>9}{'test error':>15}{'test loss':>11}{'ms/step':>9}{'kept KiB':>10}"
    )
    for network, seeds in results.items():
        for variant in seeds[0]:
            print(f"{network:<9}{variant:<12}{summary([runs[variant] for runs in seeds], test, options.batch_size)}")
    plot(results, options.plot)
    print(f"curves: {options.plot}")


if __name__ == "__main__":
    main()
