"""Measures fastdrop beside torch, and writes the docs' tables and charts from benchmarks/results.

To publish a measurement, run its subcommand with --csv, and then `tables`. Under `tools/nullgpu/run` the device is a
GPU that runs no kernel: it gives counts and the host's time, but no GPU time.
"""

import argparse
import importlib
import json
import re
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

from benchmarks import records
from benchmarks.records import Cases, Row


class Command(NamedTuple):
    """Its module has `cases(options)`, and may have `add_options(parser)`."""

    module: str
    summary: str
    devices: tuple[str, ...] = ("cpu", "cuda")
    rounds: int = 0  # by default; 0 if it takes no turns
    counts: bool = True  # so that it has something to say with no rounds


COMMANDS = {
    "whole": Command("whole", "time and memory of whole transformers", rounds=6),
    "depth": Command("depth", "time and memory of vision models with stochastic depth", rounds=9),
    "mixer": Command("mixer", "test error and training time of the stochastic depth example"),
    "lora": Command("lora", "a LoRA branch and a Llama layer, beside PEFT's", rounds=31),
    "attention": Command("attention", "attention's time on a CPU", ("cpu",), 15),
    "gpu-attention": Command("gpu_attention", "attention's time on a GPU", ("cuda",), 5, counts=False),
    "compiled": Command("compiled", "hand-written blocks under Inductor", rounds=15),
    "host": Command("host", "host time, launches and peak memory", rounds=41),
    "ops": Command("ops", "single ops, or a shape of your own, beside eager and compiled", rounds=15, counts=False),
    "sweep": Command("sweep", "random cases, ranked by their gap to torch", rounds=5, counts=False),
    "traffic": Command("traffic", "bytes that a GPU moves around a Linear or a convolution", ("cuda",)),
    "kernels": Command("kernel_report", "registers and instructions of the GPU kernels; needs no GPU", ()),
}


def _add_shared_options(parser: argparse.ArgumentParser, command: Command) -> None:
    add = parser.add_argument
    if command.devices:
        add("--device", choices=command.devices, help="by default the GPU, if there is one")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the cases whose names match")
    if command.rounds:
        hint = "; 0 only counts" * command.counts
        add("--rounds", type=int, default=command.rounds, help=f"timed turns of each contender (%(default)s){hint}")
    saves = "save each case as it ends, over its earlier rows; with no FILE, in benchmarks/results"
    add("--csv", type=Path, nargs="?", const=records.RESULTS, metavar="FILE", help=saves)
    add("--json", action="store_true", help="print JSON in place of a table")


def parse(arguments: list[str]) -> argparse.Namespace:
    style = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, **style)
    subcommands = parser.add_subparsers(dest="command", required=True, metavar="SUBCOMMAND")
    for name, command in COMMANDS.items():
        own = subcommands.add_parser(name, help=command.summary, **style)
        if arguments[:1] == [name]:  # the others may need libraries that are absent
            module = importlib.import_module(f"benchmarks.{command.module}")
            own.description = module.__doc__
            own.set_defaults(module=module, device=None, rounds=0)
            _add_shared_options(own, command)
            if hasattr(module, "add_options"):
                module.add_options(own)
    summary = "rewrite the docs' tables and charts from benchmarks/results"
    subcommands.add_parser("tables", help=summary, description=summary)
    try:
        return parser.parse_args(arguments)
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")


def run(cases: Cases, stamp: Row, path: Path | None, as_json: bool) -> int:
    """Time on a GPU is scarce, so a broken case does not stop the others, and a time limit loses no finished one."""
    found, failures, printer = [], 0, records.Printer(max(map(len, cases)))
    for name, case in cases.items():
        try:
            rows = [{"case": name} | row for row in case()]
        except ModuleNotFoundError as error:
            print(f"{name} is skipped: it needs {error.name}", file=sys.stderr)
        except Exception:
            failures += 1
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        else:
            found += rows
            if not as_json:
                printer.show(rows)
            if path:
                records.save(path, [row | stamp for row in rows])
    print(json.dumps(found) if as_json else "; ".join(stamp.values()))
    return int(failures > 0 or not found)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    if options.command == "tables":
        importlib.import_module("benchmarks.tables").write()
        importlib.import_module("benchmarks.charts").draw()
        return 0
    command, measure = COMMANDS[options.command], importlib.import_module("benchmarks.measure")
    if options.rounds < (fewest := int(not command.counts)):
        sys.exit(f"--rounds must be at least {fewest}")
    options.device = measure.prepare(options.device, command.devices)
    every = options.module.cases(options)
    if not (cases := {name: case for name, case in every.items() if options.only.search(name)}):
        sys.exit("\n  ".join(["--only matches none of:", *every]))
    path, (stem, stamp) = options.csv, measure.machine(options.device)
    if path == records.RESULTS:
        path = records.RESULTS / options.command / f"{stem}.csv"
    return run(cases, stamp, path, options.json)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
