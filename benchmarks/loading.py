"""Time and peak memory of `from_pretrained` on 4-bit checkpoints a factor of ten apart. Needs Linux, and no GPU.

With --gpu, instead loads a checkpoint of Qwen3-30B-A3B's shape onto a GPU whose memory is capped at 1.1 times its size.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import compat_patches  # noqa: F401
from compat_patches.patches.probes.tiny import write_checkpoint

from . import real_shapes
from .timing import machine, wall_seconds

SIZES = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
MODELS = {
    "AWQ Llama": ("awq", "llama", {"intermediate_size": 8192}),
    "GPTQ Mixtral": ("gptq", "mixtral", {"intermediate_size": 512, "num_local_experts": 16, "num_experts": 16}),
}
LAYER_COUNTS = (4, 40)
LARGE_MODEL, CAP = "Qwen3-30B-A3B", 1.1


def repeat_layers(source: Path, target: Path, count: int) -> None:
    """From a checkpoint of one layer."""
    tensors, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_bytes())
    copies = {key.replace("layers.0.", f"layers.{n}."): t.clone() for key, t in tensors.items() for n in range(count)}
    save_file(copies, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps({**config, "num_hidden_layers": count}))


def megabytes_in_use() -> float:
    """The proportional set size, which counts a file's page once however often it is mapped."""
    return int(re.search(r"Pss:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) * 1024 / 1e6


def load(folder: Path) -> torch.nn.Module:
    """Reads every tensor once, since a memory map costs nothing until then."""
    re.purge()  # transformers 5 compiles a pattern for each tensor, and a small model's would all be cached
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float16, device_map="cpu")
    for tensor in model.state_dict().values():
        tensor.max()
    return model


def measure(warm_up: Path, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak of extra memory. Sampling that slows the load, so they come from separate runs."""
    load(warm_up)  # for its imports
    samples = [megabytes_in_use()]
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load, folder)
        while wait([loading], timeout=0.002).not_done:
            samples.append(megabytes_in_use())
    samples.append(megabytes_in_use())
    return min(timeit.repeat(lambda: load(folder), "gc.enable()", number=1, repeat=3)), max(samples) - samples[0]


def measure_under_cap(folder: Path, cap: float) -> tuple[float, int]:
    """Seconds, and the most GPU memory that torch has reserved by the end of the load. The cap holds for a call too."""
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.get_device_properties(0).total_memory)
    model_class, models = transformers.Qwen3MoeForCausalLM, []
    seconds = wall_seconds(lambda: models.append(model_class.from_pretrained(folder, device_map="cuda")))
    peak = torch.cuda.max_memory_reserved()
    with torch.no_grad():
        assert models[0](torch.arange(8, device="cuda")[None]).logits.isfinite().all()
    return seconds, peak


def on_gpu(methods: list[str]) -> None:
    """The files have just been written, so they are read from the page cache."""
    print(f"{machine()}\n\n| {LARGE_MODEL} | Checkpoint | Peak GPU memory | Time |\n{'|---' * 4}|")
    for method in methods:
        with tempfile.TemporaryDirectory() as temporary:
            real_shapes.write_checkpoint(Path(temporary), LARGE_MODEL, method)
            size = sum(file.stat().st_size for file in Path(temporary).glob("*.safetensors"))
            with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                seconds, peak = fresh_process.apply(measure_under_cap, (Path(temporary), CAP * size))
        print(f"| {method} | {size / 2**30:.1f} GiB | {peak / 2**30:.1f} GiB | {seconds:.1f} s |", flush=True)


def on_cpu() -> None:
    print(f"| Model | Layers | Checkpoint | Peak memory | Time |\n{'|---' * 5}|")
    for name, (method, family, sizes) in MODELS.items():
        with tempfile.TemporaryDirectory() as temporary:
            tiny, one, many = (Path(temporary, part) for part in ("tiny", "one", "many"))
            write_checkpoint(tiny, method, family)
            write_checkpoint(one, method, family, num_hidden_layers=1, **SIZES, **sizes)
            many.mkdir()
            for count in LAYER_COUNTS:
                repeat_layers(one, many, count)
                with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                    seconds, peak = fresh_process.apply(measure, (tiny, many))
                size = (many / "model.safetensors").stat().st_size / 1e6
                print(f"| {name} | {count} | {size:,.0f} MB | {peak:,.0f} MB | {seconds:.2f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", nargs="+", choices=("awq", "gptq", "compressed-tensors"), help="the formats to load")
    methods = parser.parse_args().gpu
    print(f"transformers {transformers.__version__}\n")
    on_gpu(methods) if methods else on_cpu()


if __name__ == "__main__":
    main()
