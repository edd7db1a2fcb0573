"""What stands in the way of transformers' own loader, as far as that is known without running it."""

from __future__ import annotations

from importlib.util import find_spec

import torch
from packaging.version import Version

from compat_patches.versions import installed_version


def obstacle(method: str) -> str | None:
    if is_at_least("transformers", "5"):
        return _missing("gptqmodel") or (_missing("optimum") if method == "gptq" else None)
    if method == "awq":
        has_device = torch.cuda.is_available() or find_spec("intel_extension_for_pytorch")
        return _missing("awq") or (None if has_device else "it needs a GPU")
    if is_at_least("optimum", "2.1"):  # which dropped auto-gptq
        return _missing("gptqmodel")
    return _missing("optimum") or (None if find_spec("gptqmodel") else _missing("auto_gptq"))


def _missing(module: str) -> str | None:
    package = {"awq": "autoawq", "auto_gptq": "auto-gptq"}.get(module, module)
    return None if find_spec(module) else f"it needs {package}"


def is_at_least(package: str, release: str) -> bool:
    return Version(installed_version(package) or "0").release >= Version(release).release
