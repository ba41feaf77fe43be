"""Trains the MLP-Mixer of examples/depth.py with each drop path: five seeds of ten epochs. It needs the demo extra."""

import argparse
import statistics
from collections.abc import Iterator

from benchmarks.records import Cases, Row


def rows(device: str) -> Iterator[Row]:
    from examples import depth, digits

    if device != digits.DEVICE:
        raise SystemExit("The example takes a GPU if it sees one. Hide that with CUDA_VISIBLE_DEVICES=")
    data = digits.load(None)
    results = [depth.study(seed, *data, epochs=10, p=0.45) for seed in range(5)]
    for name in depth.VARIANTS:
        seconds, errors = zip(*[curves[name][-1] for curves in results], strict=True)
        row = {"variant": name, "seconds": round(statistics.median(seconds), 1)}
        yield row | {f"{of.__name__}_error": round(of(errors), 4) for of in (statistics.mean, min, max)}


def cases(options: argparse.Namespace) -> Cases:
    return {"p=0.45": lambda: rows(options.device)}
