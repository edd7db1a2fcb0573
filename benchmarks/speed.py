"""Prints each kernel's speed-up over fp16, and draws it against the number of rows."""

from __future__ import annotations

import argparse
import copy
import functools
import json
import math
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import compat_patches
from tests.older_card import pretend_to_be
from tests.oracle import relative_error

from . import contenders
from .contenders import FP16, Contender
from .timing import capture, machine, replay_microseconds, use_capturable_stream

STANDARD_SHAPES = ((4096, 4096), (4096, 14336), (14336, 4096), (5120, 27648))
OTHER_SHAPES = ((3584, 18944), (11008, 4096), (8192, 1024), (2304, 5760), (8192, 28672))
STANDARD_ROWS = (1, 16, 32, 64, 128, 256, 512, 2048)
ODD_ROWS = (1, 3, 11, 27, 50, 77, 200, 333, 900)
BYTES_IN_ROTATION = 200e6  # several times the L2 cache


class Result(NamedTuple):
    name: str
    shape: tuple[int, int]
    rows: int
    microseconds: float
    error: float
    scratch: float  # peak extra memory, as a share of the dense fp16 weight


def measure(contender: Contender, shape: tuple[int, int], row_counts: Sequence[int]) -> list[Result]:
    layer, exact = contender.build(*shape)
    size = sum(tensor.nbytes for tensor in layer.state_dict().values())
    copies = [copy.deepcopy(layer) for _ in range(max(8, math.ceil(BYTES_IN_ROTATION / size)))]
    results = []
    for rows in row_counts:
        # AutoAWQ picks its kernel by the first two dimensions, so the input has the three that a model gives it.
        x = torch.randn(1, rows, shape[0], device="cuda").to(contender.dtype)
        x = x[0] if isinstance(layer, contenders.Functional) else x
        want = x.double() @ exact
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = layer(x)
        scratch = (torch.cuda.max_memory_allocated() - before - out.nbytes) / (2 * math.prod(shape))
        graph = capture([functools.partial(each, x) for each in copies])
        microseconds = replay_microseconds(graph) / len(copies)
        results.append(Result(contender.name, shape, rows, microseconds, relative_error(out, want), scratch))
    return results


def compare(field: list[Contender], shapes: Sequence[tuple[int, int]], row_counts: Sequence[int]) -> list[Result]:
    results = []
    for contender in (FP16, *field):
        print(f"timing {contender.name}", file=sys.stderr)
        compat_patches.apply() if contender.patched else compat_patches.undo()
        for shape in shapes:
            results += measure(contender, shape, row_counts)
        torch.cuda.empty_cache()
    return results


def speed_ups(results: list[Result]) -> dict[str, dict[int, float]]:
    """Name -> rows -> the geometric mean over the shapes."""
    fp16 = {(r.shape, r.rows): r.microseconds for r in results if r.name == FP16.name}
    ratios: dict[str, dict[int, list[float]]] = {}
    for r in results:
        ratios.setdefault(r.name, {}).setdefault(r.rows, []).append(fp16[r.shape, r.rows] / r.microseconds)
    return {name: {rows: statistics.geometric_mean(v) for rows, v in by.items()} for name, by in ratios.items()}


def print_table(title: str, results: list[Result]) -> None:
    table = speed_ups(results)
    row_counts = list(table[FP16.name])
    print(f"\n{title}\n\n| Rows | {' | '.join(map(str, row_counts))} | Largest error | Scratch | us at 1 row |")
    print("|---" * (len(row_counts) + 4) + "|")
    for name, by_rows in table.items():
        own = [r for r in results if r.name == name]
        cells = [f"{value:.2f}" for value in by_rows.values()]
        largest = torch.tensor([r.error for r in own]).max()  # Python's `max` would hide a NaN
        cells += [f"{largest:.1e}", f"{max(r.scratch for r in own):.2f}"]
        cells.append(", ".join(f"{r.microseconds:.1f}" for r in own if r.rows == 1))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, by_rows in speed_ups(results).items():
        style = {"color": "black", "linestyle": ":"} if name == FP16.name else {"marker": "o", "markersize": 4}
        axes.plot(list(by_rows), list(by_rows.values()), label=name, linewidth=2.5 if "ours" in name else 1.2, **style)
    axes.set(xscale="log", xlabel="Rows (tokens in the call)", ylabel="Speed-up over fp16", ylim=(0, None))
    axes.set_xticks(STANDARD_ROWS, map(str, STANDARD_ROWS))
    axes.minorticks_off()
    axes.set_title(f"4 bits, group 128. {machine()}", fontsize=10)
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("speed.png"), help="where to draw (default: %(default)s)")
    parser.add_argument("--json", type=Path, help="write every timing here")
    parser.add_argument("--all", action="store_true", help="also time other options, shapes and row counts")
    parser.add_argument("--formats", action="store_true", help="time only our loader's layer for each kind of file")
    parser.add_argument("--floats", action="store_true", help="time only FP8, FP4, int8 and bitsandbytes' NF4")
    parser.add_argument("--only", metavar="PATTERN", default="", help="time only the contenders that this finds")
    parser.add_argument("--rows", type=int, nargs="+", help="in place of each table's own row counts")
    parser.add_argument("--mixtral-offloading", metavar="CHECKOUT", help="also time HQQ, against this checkout")
    parser.add_argument("--as-card", type=int, metavar="SM", help="on Hopper, run the code that this GPU would get")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or not (arguments.formats or arguments.floats or contenders.ours()):
        parser.error("this needs an NVIDIA GPU, and without --formats or --floats also autoawq or auto-gptq")

    if arguments.as_card:
        pretend_to_be(arguments.as_card)
    tables = {"Standard shapes": (contenders.ours() + contenders.peers(), STANDARD_SHAPES, STANDARD_ROWS)}
    if arguments.formats:
        tables = {"Formats": (contenders.formats(), STANDARD_SHAPES, (1, 16, 128))}
    if arguments.floats:
        tables = {"Floats and bytes": (contenders.floats_and_bytes(), STANDARD_SHAPES, (1, 16, 128, 2048))}
    if arguments.all:
        tables["Options"] = (contenders.options(), STANDARD_SHAPES, (1, 16, 128, 512, 2048))
    if arguments.mixtral_offloading:
        sys.path.insert(0, arguments.mixtral_offloading)
        tables["HQQ"] = (contenders.mixtral_offloading(), STANDARD_SHAPES, (1, 16, 128, 512))
    if arguments.all:
        tables["Other shapes, odd row counts"] = (contenders.ours() + contenders.peers()[:1], OTHER_SHAPES, ODD_ROWS)

    print(machine(), f"with the code for sm_{arguments.as_card}" if arguments.as_card else "")
    use_capturable_stream()
    torch.manual_seed(0)
    results = {}
    with torch.no_grad():
        for title, (field, shapes, row_counts) in tables.items():
            field = [contender for contender in field if re.search(arguments.only, contender.name)]
            results[title] = compare(field, shapes, arguments.rows or row_counts)
            print_table(title, results[title])
            if title == "Standard shapes":
                draw(results[title], arguments.plot)
    if arguments.json:
        arguments.json.write_text(json.dumps({title: [r._asdict() for r in rs] for title, rs in results.items()}))


if __name__ == "__main__":
    main()
