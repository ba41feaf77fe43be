"""Writes the docs' tables. A page asks for one with `<!-- table: NAME FILES -->` and a later `<!-- end -->`.

NAME is one of TABLES, and FILES a glob in benchmarks/results. A column with no figures is left out.
"""

import re
from collections.abc import Callable, Iterable

from benchmarks.records import RESULTS, ROOT, Row, grouped, read

Column = Callable[[list[Row]], str]  # a cell, from the rows of one line
Line = Callable[[Row], str | None]  # the line that a row belongs to, if any
Table = dict[str, Line | Column]  # by title: a Line, and then Columns
MARKED = re.compile(r"(<!-- table: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def values(rows: list[Row], fields: str, **where: str) -> list[float]:
    """Each of the fields, in the rows whose other fields match these regular expressions."""
    chosen = [row for row in rows if all(re.fullmatch(pattern, row[name]) for name, pattern in where.items())]
    return [float(row[field]) for field in fields.split() for row in chosen if row.get(field)]


def each(fields: str, form: str = ".2f", fold: Callable[[list[float]], Iterable[float]] = list, **where: str) -> Column:
    return lambda rows: ", ".join(format(value, form) for value in fold(values(rows, fields, **where)))


def span(fields: str, form: str = ".2f", **where: str) -> Column:
    ends = each(fields, form, lambda found: sorted(found)[:: max(1, len(found) - 1)], **where)
    return lambda rows: " to ".join(dict.fromkeys(ends(rows).split(", ")))


def _variants(title: str, field: str, form: str = ".2f") -> dict[str, Column]:
    names = {"stock": "stock", "enable": "`enable`", r"enable\+convert": "both lines"}
    return {f"{title}: {name}": each(field, form, variant=variant) for variant, name in names.items()}


def _over_stock(field: str) -> Column:
    return each(field, fold=lambda found: [found[1] / found[0]], case=".*batch 128", variant="stock|converted")


def _ops(clock: str) -> Table:
    """The module's row follows the function's, and stands for fastdrop where there is one."""
    us, ratio, ours = f"{clock}_us", f"{clock}_ratio", "functional|module"
    kept = each("kept_mib", ".0f", lambda found: found[-3:], contender=f"{ours}|eager|no_dropout")
    return {
        "Case": _by(),
        "fastdrop, µs": each(us, ".0f", lambda found: found[-1:], contender=ours),
        "Speed-up over eager": each(ratio, contender="eager"),
        "over compile": each(ratio, contender="compile"),
        "Time over no dropout": each(ratio, contender="no_dropout"),
        "Functional, µs": each(us, ".0f", contender="functional"),
        "Compiled, µs": each(us, ".0f", contender="compiled"),
        "Kept MiB: fastdrop, eager, no dropout": kept,
        "Elementwise, in the GEMM, µs": each(us, ".0f", contender="elementwise|in_gemm"),
    }


def _per_score(**where: str) -> Column:
    return each("per_element", ".1f", lambda found: found and [sum(found)], **where)


def _by(pattern: str = "(.*)") -> Line:
    """A line for each value of the pattern's group in the cases' names."""
    return lambda row: (found := re.match(pattern, row["case"])) and found[1]


def _attention_kernel(row: Row) -> str | None:
    maker = "torch's memory-efficient kernel" if row["function"] == "fmha" else row["versions"].split(", ")[-1]
    return f"{row['case'].split()[0]}, {maker}" if row["function"].startswith(("attention", "fmha")) else None


def _mask_kernel(row: Row) -> str | None:
    name = f"{row['kernel']}: {row['function']}"
    return next((line for line, pattern in _KERNELS.items() if re.fullmatch(pattern, name)), None)


_KERNELS = {
    "CUDA, plain dropout": "cuda plain.*",
    "Triton, elementwise": "triton elementwise.*",
    "Mask on a GEMM's input, the whole main loop": "triton linear.*: masked_input",
    "Both gradients of a narrow Linear, the whole main loop": "triton linear.*: both_gradients",
    "Mask on a GEMM's output, the whole kernel": "triton linear.*: masked_output",
    "LoRA at rank 16, main loop: both gradients of `up`": ".*bfloat16 r=16: up_gradients",
    "LoRA at rank 16, main loop: both gradients of `down`": ".*bfloat16 r=16: both_gradients",
    "With fp32 adapters: both gradients of `up`": ".*float32 r=16: up_gradients",
    "With fp32 adapters: both gradients of `down`": ".*float32 r=16: both_gradients",
}
_LAUNCHES = {"Launches: ours, stock": lambda rows: rows[0].get("launches", "").replace("/", ", ")}
_LENGTHS = {"Tokens": lambda rows: ", ".join(case.split()[-1] for case in grouped(rows))}
_BY_LENGTH = {f"{n:,}": span("time", variant="fastdrop", case=rf"\w+ {n}x.*") for n in (50, 128, 512, 1024, 4096)}
_LORA_TIMES = {"Converted, p=0.1": "time_ours", "Converted, p=0": "time_ours_p0", "Stock PEFT, p=0.1": "time_dropout"}
_LORA_COUNTS = {"Bytes moved": "bytes", "Launches": "launches", "Peak memory": "peak"}
_PEERS = {"Bytes over no dropout": "over_no_dropout", "over eager": "over_eager", "over compiled": "over_compiled"}
_DEPTH = {"FLOPs": "flops", "Time": "time", "Bytes kept": "memory"}
TABLES: dict[str, Table] = {
    "whole": {"Model": _by(r"(.*) \d+"), **_LENGTHS, **_variants("Time", "time"), **_variants("Memory", "memory")},
    "host": {"Case": _by(), "Time": each("time"), **_LAUNCHES, "Peak memory": each("peak")},
    "compiled": {"Block": _by(), **_variants("Launches", "launches", ".0f"), **_variants("Peak", "memory")},
    "attention": {"Tokens": _by(r"(\w+)"), **_BY_LENGTH},
    "scores": {
        "Instructions for each score": _attention_kernel,
        "Forward": _per_score(kernel=".*(padded w=64|forward)"),
        "Backward": _per_score(kernel=".*backward.*"),
    },
    "instructions": {"Kernel": _mask_kernel, "Instructions for each element": span("per_element", ".1f")},
    "lora-times": {"Case": _by("(.*), rank")} | {title: each(field) for title, field in _LORA_TIMES.items()},
    "lora-counts": {"Case": _by()} | {title: each(f"{field} {field}_p0") for title, field in _LORA_COUNTS.items()},
    "ops-wall": _ops("wall"),
    "ops-gpu": _ops("gpu"),
    "sweep": {
        "Cases": lambda row: f"{row['cases']} in {row['group']}",
        "Worst, and the next": each("worst second_worst"),
        "Median": each("median"),
        "Best": each("best", ".3g"),
    },
    "traffic": {"Case": _by()} | {title: each(field) for title, field in _PEERS.items()} | _LAUNCHES,
    "depth": {"Model": _by("(.*), batch")} | {title: each(of, variant="converted") for title, of in _DEPTH.items()},
    "depth-counts": {
        "Model": _by("(.*), batch"),
        "FLOPs": each("flops", case=".*batch 128"),
        "Peak memory": _over_stock("MiB"),
        "Bytes moved": _over_stock("moved_MiB"),
        "Launches": _over_stock("launches"),
        "Host time at batch 128, 32": each("time", variant="converted"),
    },
    "mixer": {
        "Drop path": lambda row: row["variant"],
        "Test error: mean": each("mean_error", ".2%"),
        "range": span("min_error max_error", ".1%"),
        "Seconds": each("seconds", ".1f"),
    },
}


def conditions(rows: list[Row]) -> list[str]:
    """Each machine and version that the rows came from. One with few of the cases names them."""
    groups = grouped(rows, lambda row: "; ".join(filter(None, [row["hardware"], row["versions"], row.get("note")])))
    few = {stamp: grouped(own) for stamp, own in groups.items() if len(groups) > 1 and len(grouped(own)) <= 3}
    return [stamp + f" ({'; '.join(few[stamp])})" if stamp in few else stamp for stamp in groups]


def table(name: str, files: str) -> str:
    line_of, *columns = TABLES[name].values()
    rows = [row for path in sorted(RESULTS.glob(files)) for row in read(path) if line_of(row)]
    lines = [[line, *(column(own) for column in columns)] for line, own in grouped(rows, line_of).items()]
    filled = [cells for cells in zip(TABLES[name], *lines, strict=True) if any(cells[1:])]
    header, *body = (f"| {' | '.join(cells)} |" for cells in zip(*filled, strict=True))
    caption = " ".join(f"{text}." for text in conditions(rows))
    return "\n".join([header, "|" + "---|" * len(filled), *body, "", f"*{caption}*", ""])


def rewritten(text: str) -> str:
    return MARKED.sub(lambda found: found[1] + table(found[2], found[3]) + found[4], text)


def write() -> None:
    for page in (ROOT / "docs").glob("*.md"):
        if MARKED.search(text := page.read_text(encoding="utf-8")):
            page.write_text(rewritten(text), encoding="utf-8")
