"""`compat-patches verify --kernels`: checks every kernel's examples on this machine's GPUs, whatever is on record."""

from __future__ import annotations

import functools
import json
import sys
from collections import Counter
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, NamedTuple

from ..probing.process import Crashed, Hung, NotStarted, in_fresh_process
from .terminal import wrapped
from .verify import SCHEMA, describe_machine, how_many_at_once, look_at_gpus, show_progress

if TYPE_CHECKING:
    import torch

RIGHT, WRONG, NOT_BUILT, CRASHED = OUTCOMES = ("right", "wrong", "not built", "crashed or hung")
_BATCH = 6  # variants in one process


class Job(NamedTuple):
    device: str
    gpu: str
    number: int  # among that GPU's examples
    kernel: str
    variant: str


class Result(NamedTuple):
    gpu: str
    kernel: str
    variant: str
    outcome: str
    reason: str = ""


def main(as_json: bool) -> int:
    """Returns 1 unless every variant is right. Without a GPU there are none."""
    gpus, free_bytes = look_at_gpus()
    try:
        jobs, obstacle = in_fresh_process(_list_jobs, {})
    except (Crashed, Hung, NotStarted) as error:
        jobs, obstacle = [], f"listing the kernels {error}"
    results: list[Result] = []
    with ThreadPool(how_many_at_once(free_bytes)) as pool:
        for found in pool.imap(_check_apart, [jobs[first : first + _BATCH] for first in range(0, len(jobs), _BATCH)]):
            results += found
            if sys.stderr.isatty():
                show_progress(f"[{len(results)}/{len(jobs)}]")
    show_progress("")
    if as_json:
        kernels = [result._asdict() for result in results]
        print(
            json.dumps({"schema": SCHEMA, **describe_machine(gpus), "obstacle": obstacle, "kernels": kernels}, indent=2)
        )
    else:
        print(_describe(results) if results else wrapped(f"cannot check here: {obstacle}"))
    return int(any(result.outcome != RIGHT for result in results))


def _describe(results: list[Result]) -> str:
    lines = []
    for gpu in dict.fromkeys(result.gpu for result in results):
        own = [result for result in results if result.gpu == gpu]
        counts = Counter(result.outcome for result in own)
        lines.append(wrapped(f"{gpu}: " + "; ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)))
        for result in own:
            if result.outcome != RIGHT:
                lines += [wrapped(f"{result.kernel}: {result.outcome}: {result.reason}", 2), wrapped(result.variant, 4)]
    return "\n".join(lines)


def _check_apart(jobs: list[Job]) -> list[Result]:
    """A kernel can take its process down. Then each of the batch gets a process to itself."""
    try:
        return in_fresh_process(functools.partial(_check, jobs), {"COMPAT_PATCHES_STRICT": "0"})
    except (Crashed, Hung, NotStarted) as error:
        if len(jobs) > 1:
            return [result for job in jobs for result in _check_apart([job])]
        return [Result(job.gpu, job.kernel, job.variant, CRASHED, str(error)) for job in jobs]


# These run in a fresh process.


def _devices() -> list[torch.device]:
    import torch

    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]


def _list_jobs() -> tuple[list[Job], str]:
    """For one GPU of each kind. Also why there is none, if so."""
    from ..kernels.device import GpuInfo, gpu_info
    from ..kernels.triton import catalogue

    jobs, obstacle = [], ""
    for gpu, device in {gpu_info(device): device for device in reversed(_devices())}.items():
        if not isinstance(gpu, GpuInfo):
            obstacle = gpu
            continue
        name = f"{gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]})"
        jobs += [Job(str(device), name, number, v.name, str(v)) for number, v in enumerate(catalogue.examples(gpu))]
    return jobs, "" if jobs else obstacle


def _check(jobs: list[Job]) -> list[Result]:
    import torch

    from ..kernels.triton import catalogue

    results = []
    for job in jobs:
        was_built, fault = catalogue.check_example(torch.device(job.device), job.number)
        outcome = NOT_BUILT if not was_built else WRONG if fault else RIGHT
        results.append(Result(job.gpu, job.kernel, job.variant, outcome, fault))
        if fault and torch.cuda.is_initialized():
            torch.cuda.synchronize(job.device)  # after an illegal access this raises, and the rest get another process
    return results
