"""For `check`: how a model would run here once it is loaded. It asks what the layers and `generate` will ask."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

import compat_patches
from compat_patches.checkpoints.build import PackedLayer
from compat_patches.checkpoints.dialects.known_settings import names
from compat_patches.decoding import eligibility
from compat_patches.engine.settings import active
from compat_patches.formats.cpu_layouts import CpuLayout
from compat_patches.graphs import capture
from compat_patches.graphs.guard import Uncapturable
from compat_patches.graphs.shadow import modules_outside_experts
from compat_patches.kernels import WeightSpec, triton
from compat_patches.kernels.forms import faster_layout
from compat_patches.kernels.interface import operands
from compat_patches.kernels.status import back_end_status
from compat_patches.layers.experts import Experts
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.layers.moe import has_packed_experts
from compat_patches.record import APPLIED, WAITING

from ..generation.frontend import TransformersFrontend

FAST = "fast: its steps are replayed as a CUDA graph, if the first capture agrees with the eager model"
# What only a running step shows, by `model_type`. A test holds it to the sweep's table in docs/families.md.
SEEN_TO_RUN_EAGERLY = {
    "its KV cache is compressed": names(
        "axk2 deepseek_v32 deepseek_v4 glm_moe_dsa hy_v4 mistral_large4 qwen4 qwen4_moe qwen4_moe_text qwen4_text"
    ),
    "its step reads a value on the host": names("big_bird git jetmoe megatron-bert rembert xglm"),
    "it keeps state outside an ordinary KV cache": names("dory minimax recurrent_gemma unlimited_ocr"),
    "its attention is of a kind of its own": names("diffllama doge gpt_neox_japanese hrm_text inkling_text"),
    "it decodes in a way of its own": names("kosmos-2 kosmos-2.5 openai-gpt"),
}
_DEPENDS_ON_THE_RELEASE = names("falcon gptj opt")


def first_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def why_off(patch_id: str) -> str | None:
    status = next((status for status in compat_patches.status() if status.id == patch_id), None)
    if status is None or status.state in (APPLIED, WAITING):
        return None
    return f"{patch_id} is {status.state}: {status.reason}"


def memory_of(model: Any) -> int:
    """Of an empty model's tensors, once they are filled."""
    return sum({id(tensor): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}.values())


def kernels_of(layers: Sequence[PackedLayer], act_order: Sequence[bool], dtype: torch.dtype) -> list[str]:
    """For a model of this dtype on the first device."""
    found: Counter[str] = Counter()
    for spec, count in _specs(layers, act_order).items():
        found[
            _kernel(spec, dtype) if spec else "no kernel: plain torch expands what is read of a table or a router"
        ] += count
    return [
        f"{kernel} ({count} of {len(layers)})" if len(found) > 1 else kernel for kernel, count in found.most_common()
    ]


def kernel_of_bitsandbytes() -> str:
    back_end = back_end_status(active.kernels)
    return str(back_end) if back_end.gpu else f"bitsandbytes' own run, because {back_end.obstacle}"


def obstacle_in_layers(layers: Sequence[PackedLayer], act_order: Sequence[bool], dtype: torch.dtype) -> str | None:
    obstacles = (triton.obstacle(spec, dtype, active.kernels) for spec in _specs(layers, act_order) if spec)
    return next((f"a layer runs on plain torch: {obstacle}" for obstacle in obstacles if obstacle), None)


def speed_of_generate(model: Any, in_layers: str | None, will_fit: bool) -> str | None:
    """`in_layers` is what keeps the packed layers off a graph, if anything. None for a model that cannot generate."""
    if not model.can_generate():
        return None
    of_the_device = capture.obstacle(first_device())
    here = (
        why_off("transformers.fast-generate")
        or (of_the_device and of_the_device.text)
        or back_end_status(active.kernels).obstacle
    )
    offloaded = not will_fit and "some of its layers will be offloaded"
    obstacle = here or in_layers or offloaded or obstacle_in_family(model)
    if obstacle:
        return f"at transformers' usual speed, because {obstacle}"
    if not type(model).__module__.startswith("transformers.") or model.config.model_type in _DEPENDS_ON_THE_RELEASE:
        return "not known for this family's code. After a first call, `compat_patches.status()` tells"
    return FAST


def obstacle_in_family(model: Any) -> str | None:
    config, frontend = model.config.get_text_config(), TransformersFrontend(model)
    if model.config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if not getattr(config, "num_attention_heads", None):
        return "it has no attention"
    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        return "its cache is of a class of its own"
    if getattr(model.generation_config, "use_cache", None) is False:
        return "its config turns the KV cache off"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "the model is given no position_ids"
    for reason, families in SEEN_TO_RUN_EAGERLY.items():
        if not families.isdisjoint([config.model_type, model.config.model_type]):
            return reason
    modules = dict(modules_outside_experts(model))
    if any(map(has_packed_experts, modules.values())):
        if model.dtype not in (torch.float16, torch.bfloat16):
            return f"its experts run one by one in {model.dtype}"
        if any(isinstance(module, Experts) for module in modules.values()) and (
            off := why_off("transformers.grouped-experts")
        ):
            return off
    try:
        frontend.check(model)
        eligibility.check_code(modules, (), frontend)
    except Uncapturable as refusal:
        return str(refusal)
    return None


def _specs(layers: Sequence[PackedLayer], act_order: Sequence[bool]) -> Counter[WeightSpec | None]:
    """None stands for the packed modules that are not linear layers."""
    kinds: dict[object, WeightSpec | None] = {}
    counts: Counter[WeightSpec | None] = Counter()
    for layer, is_ordered in zip(layers, act_order):
        kind = type(layer.module), layer.storage, is_ordered, *(tensor.dtype for tensor in layer.tensors.values())
        if kind not in kinds:
            kinds[kind] = _spec(layer, is_ordered) if isinstance(layer.module, QuantizedLinear) else None
        counts[kinds[kind]] += 1
    return counts


def _spec(layer: PackedLayer, act_order: bool) -> WeightSpec:
    weight = layer.storage.read({name: tensor.to("meta") for name, tensor in layer.tensors.items()})
    act_order &= "g_idx" in weight.tensors
    dtypes = tuple(tensor.dtype for tensor in operands(weight, act_order))
    return WeightSpec(weight.layout, act_order, False, dtypes, first_device())


def _kernel(spec: WeightSpec, dtype: torch.dtype) -> str:
    if (obstacle := triton.obstacle(spec, dtype, active.kernels)) is None:
        return str(back_end_status(active.kernels))
    if isinstance(faster_layout(spec, dtype, active.kernels, may_sort=True), CpuLayout):
        return "torch's 4-bit operators for the CPU run"
    return f"plain torch runs, because {obstacle}"
