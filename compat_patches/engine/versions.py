"""Which release of a library is present, and whether a patch's range includes it."""

from __future__ import annotations

import functools
import json
import sys
from importlib import metadata, resources, util
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from ..record import NOT_INSTALLED, NOT_NEEDED, UNRECOGNISED
from ..record import Range as Range
from .declarations import plugin_patches

# Package -> the module that it provides, then the other names under which it is distributed.
PACKAGES = {
    "torch": ("torch",),
    "triton": ("triton", "pytorch-triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm"),
    "transformers": ("transformers",),
    "autoawq": ("awq",),
    "auto-gptq": ("auto_gptq",),
    "bitsandbytes": ("bitsandbytes",),
    "accelerate": ("accelerate",),
    "optimum": ("optimum",),
    "peft": ("peft",),
}
UNKNOWN = "unknown"


class Verdict(NamedTuple):
    state: str | None  # None if the patch should go on
    reason: str


@functools.cache
def ranges() -> dict[str, Range]:
    files = resources.files("compat_patches.version_matrix").joinpath("ranges").iterdir()
    ours = {patch_id: Range(**fields) for file in files for patch_id, fields in json.loads(file.read_bytes()).items()}
    return ours | {patch.id: patch.releases for patch, _ in plugin_patches}


def installed_version(package: str) -> str | None:
    """The imported module's word counts first, since metadata may belong to a copy that it shadows."""
    module_name, *aliases = PACKAGES.get(package, (package.replace("-", "_"),))
    module = sys.modules.get(module_name)
    version = getattr(module, "__version__", None)
    if isinstance(version, str):
        return str(version)
    return _distributed_version(package, *aliases) or (UNKNOWN if module or _is_importable(module_name) else None)


def is_at_least(package: str, release: str) -> bool:
    return Version(installed_version(package) or "0").release >= Version(release).release


@functools.cache
def _distributed_version(*names: str) -> str | None:
    for name in names:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def _is_importable(module_name: str) -> bool:
    spec = util.find_spec(module_name)
    return spec is not None and spec.origin is not None  # any stray folder is a namespace package


def verdict_for(patch_id: str, forced: bool = False) -> Verdict:
    """Whether the installed release of the patch's library is in its range."""
    affected = ranges()[patch_id]
    if affected.package is None:
        return Verdict(None, "has no version, so it is recognised by its structure")
    return judge(affected, installed_version(affected.package), forced)


def is_absent(library: str) -> bool:
    """False for a name that is no package which we know, such as a checkout's."""
    return library in PACKAGES and installed_version(library) is None


def judge(affected: Range, version: str | None, forced: bool) -> Verdict:
    """A development build may or may not have a release's changes, so at either edge it gets the patch."""
    if version is None:
        return Verdict(NOT_INSTALLED, f"{affected.package} is not installed")
    found = f"{affected.package} {version}"
    if forced:
        return Verdict(None, f"{found}, forced")
    try:
        release = Version(version)
    except InvalidVersion:
        return Verdict(
            UNRECOGNISED, f"cannot read {affected.package}'s version {version!r}; COMPAT_PATCHES_FORCE overrides"
        )
    if affected.since and release < Version(f"{affected.since}.dev0"):
        return Verdict(NOT_NEEDED, f"{found} predates {affected.since}, where this patch begins")
    if affected.fixed_in and release >= Version(affected.fixed_in):
        return Verdict(NOT_NEEDED, f"{found} has upstream's fix, from {affected.fixed_in}")
    if is_untested(affected, version):
        return Verdict(None, f"{found}, untested (the newest tested is {affected.tested})")
    return Verdict(None, found)


def is_untested(affected: Range, version: str) -> bool:
    """Whether the release is newer than any that the patch was tested on."""
    try:
        return affected.tested is not None and Version(Version(version).public) > Version(affected.tested)
    except InvalidVersion:
        return False
