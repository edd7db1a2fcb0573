"""Builds each causal and vision family of transformers tiny, packs it, and holds its fast logits against the eager.

    python -m tests.generation.sweep [--write] [FAMILY ...]

`--write` puts the table of routes into docs/families.md. It fails if a family gets wrong logits, or an error that it
does not get eagerly. Without a GPU it runs on the tests' stand-in for graphs, in about ten minutes.
"""

import argparse
import math
import re
import sys
import traceback
import warnings
from collections import defaultdict
from contextlib import suppress

import pytest
import torch
import transformers

import tests.conftest  # which chooses Triton's interpreter where there is no GPU
from compat_patches.decoding import payoff
from compat_patches.patches.transformers.generation import attachment
from tests.processes import ROOT

from .any_family import CAUSAL, VISION, packed_model, with_picture
from .runs import PROMPT, counting_replays, eager_run, eagerly, generate
from .tape import stand_in_for_graphs

PAGE, MARK = ROOT / "docs/families.md", "<!-- written by `python -m tests.generation.sweep --write` -->\n"
FUSED, GRAPH, UNTRIED = "Fused", "A graph, with its own attention code", "Not tried: the sweep cannot build it tiny"
_STEPS, _LIMIT = 3, 0.02


def _runs_eagerly(model, prompt, picture):
    with eagerly():
        assert torch.stack(generate(model, prompt, 2, **picture).logits).isfinite().all()
    return prompt, picture


def route_of(family, dtype=torch.float16):
    """The route, a mark if it had a picture, and details. It raises where the import does harm."""
    try:
        model, prompt, picture = packed_model(family, dtype), PROMPT[:1, :6], {}
        with suppress(Exception):  # a family that wants its pictures in a form of its own gets text alone
            prompt, picture = _runs_eagerly(model, *with_picture(model, prompt))
        _runs_eagerly(model, prompt, picture)
    except Exception as error:
        return UNTRIED, "", repr(error)
    with counting_replays() as replays:
        out = generate(model, prompt, _STEPS, **picture)
    status = attachment.status_of(model)
    reason = status.reason or "its decoder has nothing to pack, or a loop of its own"
    route, fused = f"Eager: {re.sub(r'(?<=layer )[0-9]+|(?<=[.])[0-9]+', 'N', reason)}", dict(status.fused)
    got, expected = (torch.stack(each.logits).float() for each in (out, eager_run(model, out, prompt, **picture)))
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    if errors.max() > _LIMIT and dtype is torch.float16:  # some tiny models magnify rounding, or meet a near tie
        return route_of(family, torch.float32)
    assert errors.max() < _LIMIT, f"its logits are {errors.max():.1%} off the eager model's"
    if len(replays) >= _STEPS - 1:
        route = FUSED if fused.get("attention layers") or fused.get("latent attention layers") else GRAPH
    return route, "*" * bool(picture), ", ".join(f"{count} {kind}" for kind, count in fused.items() if count)


def table(routes):
    families = defaultdict(list)
    for family, (route, mark) in routes.items():
        families[route].append(f"`{family}`" + mark.replace("*", "\\*"))
    order = sorted(
        families, key=lambda route: (route != FUSED, route != GRAPH, route == UNTRIED, -len(families[route]))
    )
    rows = "".join(f"| {route} | {', '.join(families[route])} |\n" for route in order)
    note = f"On transformers {transformers.__version__}. A star marks a vision model that was given a picture."
    return f"\n{note}\n\n| Route | Families |\n|---|---|\n{rows}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=sorted({*CAUSAL, *VISION}))
    parser.add_argument("--write", action="store_true")
    options, routes, failures = parser.parse_args(), {}, []
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with pytest.MonkeyPatch.context() as changes:
        tests.conftest.apply_with(changes, COMPAT_PATCHES_KERNELS="triton")
        changes.setattr(payoff, "BREAK_EVEN", 1)
        changes.setattr(payoff, "PROMPT_PATIENCE", math.inf, raising=False)
        if not tests.conftest.GPUS:
            stand_in_for_graphs(changes)
        for family in options.families:
            try:
                route, mark, details = route_of(family)
                routes[family] = route, mark
                print(f"{family}{mark}: {route} ({details[:160]})", flush=True)
            except Exception:
                failures.append(family)
                print(f"{family}: FAILED", traceback.format_exc(-4), flush=True)
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")
    if options.write:
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + table(routes))


if __name__ == "__main__":
    main()
