"""Makes a saved config.json mean the same to transformers 4 and 5."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_OWN_KEYS = ("rope_theta", "partial_rotary_factor")  # 5 keeps these among the rope parameters
_WITH_TWO_ROPES_IN_4 = ("gemma3", "olmo3")
_GPT_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


@contextmanager
def editing_config(folder: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    path = Path(folder, "config.json")
    settings = json.loads(path.read_bytes())
    yield settings
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def add_older_names(settings: dict[str, Any]) -> None:
    """transformers 4 ignores the names that it does not know, and takes its defaults in their place."""
    aliases = {"torch_dtype": "dtype"}
    if rope := settings.get("rope_parameters"):
        for name, value in _older_rope_settings(rope, settings.get("model_type")).items():
            settings.setdefault(name, value)
        aliases["num_experts"] = "num_local_experts"  # in Qwen3-MoE
    if isinstance(settings.get("text_config"), dict):
        settings["text_config"] = dict(settings["text_config"])
        add_older_names(settings["text_config"])
    for older, newer in aliases.items():
        if newer in settings:
            settings.setdefault(older, settings[newer])


def _older_rope_settings(rope: dict[str, Any], model_type: str | None) -> dict[str, Any]:
    if "sliding_attention" in rope:  # one set for each kind of layer
        if not str(model_type).startswith(_WITH_TWO_ROPES_IN_4):
            return {}  # 4 cannot load the family, and 5 would take `rope_scaling` for the whole of `rope_parameters`
        local = rope["sliding_attention"]["rope_theta"]
        return {**_older_rope_settings(rope.get("full_attention") or {}, model_type), "rope_local_base_freq": local}
    names = _GPT_NEOX_KEYS if model_type == "gpt_neox" else {}
    settings = {names.get(key, key): rope[key] for key in _OWN_KEYS if key in rope}
    if rope.get("rope_type", "default") != "default":
        scaling = {key: value for key, value in rope.items() if key not in _OWN_KEYS}
        if model_type == "phi3":  # accepts exactly these
            scaling = {"type": rope["rope_type"], **{key: rope[key] for key in ("short_factor", "long_factor")}}
        settings["rope_scaling"] = scaling
    return settings
