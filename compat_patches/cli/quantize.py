"""`compat-patches quantize`: packs a model, or an adapter together with its base, as a GPTQ checkpoint."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.registry import registry
from ..record import APPLIED
from .machine import LOADER
from .samples import read_samples
from .terminal import CommandError, wrapped

if TYPE_CHECKING:
    from compat_patches.patches.transformers.quantizing.conversion import Conversion

_FILES_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer*.json", "*.safetensors", "*model*.bin")
_BITS_IN_VLLM = (4, 8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model or a PEFT adapter: a folder, or a name on the Hub")
    add("output", metavar="OUTPUT", type=Path, help="a folder that holds no model yet")
    add("--data", metavar="FILE", type=Path, help="calibration text, or JSON lines; without it, round to nearest")
    add("--bits", type=int, choices=(2, 3, 4, 8), default=4, help="by default, 4")
    add("--group-size", type=int, choices=(32, 64, 128, -1), help="by default, the largest that divides every layer")
    add("--trust-remote-code", action="store_true", help="run the model's own Python files")


def main(options: argparse.Namespace) -> int:
    _require_no_model(options.output)
    samples = read_samples(options.data) if options.data else []
    try:
        from compat_patches.patches.transformers.quantizing.conversion import Conversion
    except ImportError as error:
        raise CommandError(f"quantize needs torch, accelerate and transformers 4.40 or later: {error}", 1) from None
    loader = next(status for status in registry.status() if status.id == LOADER)
    if loader.state != APPLIED:
        raise CommandError(f"quantize needs the patch {LOADER}, which is {loader.state} ({loader.reason})", 1)
    try:
        conversion = Conversion(options.model, samples, options.bits, options.group_size, options.trust_remote_code)
        print(wrapped(" ".join(_plan(conversion, options.bits))), file=sys.stderr, flush=True)
        outcome = conversion.write(options.output)
    except (ImportError, OSError, ValueError) as error:
        raise CommandError(str(error), 1) from None
    except Exception as error:  # a damaged file or a chat template fails in its library's own way
        raise CommandError(f"quantizing {options.model} stopped with {type(error).__name__}: {error}", 1) from None
    groups = "one group for each output" if conversion.group_size == -1 else f"groups of {conversion.group_size}"
    print(wrapped(f"Wrote {options.output}: {outcome.packed_layers} layers of {options.bits} bits, in {groups}."))
    if narrow := outcome.too_narrow:
        print(wrapped(f"{len(narrow)} layers, such as {narrow[0]}, stay dense: a width of each is no multiple of 32."))
    return 0


def _require_no_model(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CommandError(f"{folder} is a file, and OUTPUT must be a folder")
    if held := [file.name for pattern in _FILES_OF_A_MODEL for file in folder.glob(pattern)]:
        raise CommandError(f"{folder} holds a model already ({held[0]}); choose another folder")


def _plan(conversion: Conversion, bits: int) -> list[str]:
    source = conversion.source
    sentences = [
        source.adapter and f"Merging the adapter into {source.adapter.base}.",
        f"Calibrating with GPTQ on {conversion.tokens:,} tokens."
        if conversion.tokens
        else "Rounding to nearest, since there is no calibration data. --data FILE gives a more accurate model.",
        source.is_packed and "The weights are quantized already, and a second rounding may add to their error.",
        conversion.tokenizer is None and "The model has no tokenizer, so the output will have none.",
        bits not in _BITS_IN_VLLM and f"Recent releases of vLLM do not read {bits} bits.",
    ]
    return [sentence for sentence in sentences if isinstance(sentence, str)]
