"""Every patch in this process, and the imports that set them off."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType

from ..record import DISABLED, Patch, Status
from .declarations import broken_plugins, declared_patches
from .finder import Finder
from .installation import Installation
from .messages import set_log_level, warn_once
from .patterns import matches
from .settings import Settings, active, read_settings

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from contextlib import ExitStack


class Registry:
    """Holds no lock: a lock around the imports that a fix needs can deadlock, and each module is imported once."""

    def __init__(self, declared: list[tuple[Patch, str]], broken_plugins: Sequence[Status] = ()) -> None:
        self._declared, self._broken_plugins = declared, broken_plugins
        self.ids = [patch.id for patch, _ in declared] + [plugin.id for plugin in broken_plugins]
        self._patterns = {pattern for patch, _ in declared for pattern in patch.fixes}
        self._prefixes = tuple({pattern.partition("*")[0] for pattern in self._patterns} - {""})
        self._suffixes = tuple({pattern.rpartition("*")[2] for pattern in self._patterns if pattern[0] == "*"})
        self._finder = Finder(self._is_wanted, self._surround, self._patch)
        self._settings: Settings | None = None
        self._installations: list[Installation] = []
        self._half_imported: list[ModuleType] = []
        self._patched: dict[int, ModuleType] = {}

    def apply(self, model: object = None) -> None:
        if model is not None and not hasattr(model, "modules"):
            raise TypeError(f"apply() takes a torch.nn.Module, not a {type(model).__name__}")
        settings = read_settings(self.ids)
        if settings != self._settings:
            self.undo()
            self._settings = settings
            set_log_level(settings.log_level)
            if settings.enabled:
                active.kernels, active.strict = settings.kernels, settings.strict
                self._installations = [Installation(*declaration, settings) for declaration in self._declared]
                for plugin in self._broken_plugins:
                    if plugin.id not in settings.disabled:
                        warn_once(f"{plugin.id} was left out. {plugin.reason}")
        if settings.enabled:
            self._finder.install()
            wanted = [module for name, module in list(sys.modules.items()) if self._is_wanted(name)]
            self._half_imported = [module for module in wanted if isinstance(module, ModuleType)]
            self._patch_finished_imports()
        if model is not None or self._has_edits():
            self._rebind_saved_forwards(model)

    def undo(self) -> None:
        self._finder.remove()
        active.kernels, active.strict = "auto", False
        had_edits = self._has_edits()
        self._revert()
        self._settings, self._installations, self._half_imported, self._patched = None, [], [], {}
        if had_edits:
            self._rebind_saved_forwards(None)

    def status(self) -> list[Status]:
        if not self._installations:
            reason = "undo() was called" if self._settings is None else "COMPAT_PATCHES turns everything off"
            return [Status(patch_id, DISABLED, reason) for patch_id in self.ids]
        self._patch_finished_imports()
        return [*(installation.status() for installation in self._installations), *self._broken_plugins]

    def remarks(self, patch_id: str) -> list[str]:
        return next(installation.remarks() for installation in self._installations if installation.patch.id == patch_id)

    def _is_wanted(self, name: str) -> bool:
        plausible = name.startswith(self._prefixes) or name.endswith(self._suffixes)
        return plausible and any(matches(name, pattern) for pattern in self._patterns)

    def _surround(self, module: ModuleType) -> ExitStack:
        from contextlib import ExitStack

        contexts = ExitStack()
        for installation in self._installations:
            patch = installation.patch
            if patch.during_import and any(matches(module.__name__, pattern) for pattern in patch.fixes):
                installation.surround(module, contexts)
        return contexts

    def _patch(self, module: ModuleType) -> None:
        self._patched[id(module)] = module
        concerned = self._install(module)
        if any(installation.error and installation.edits for installation in concerned):
            self._roll_back_failures()
        self._patch_finished_imports()
        if self._settings is not None and self._settings.strict:
            for installation in concerned:
                if installation.error:  # on a retry too, which would otherwise succeed unpatched
                    raise installation.error

    def _install(self, module: ModuleType) -> list[Installation]:
        """Returns the patches that name the module."""
        concerned = []
        for installation in self._installations:
            for pattern, fix in installation.patch.fixes.items():
                if matches(module.__name__, pattern):
                    concerned.append(installation)
                    if not installation.error:
                        installation.install(module, fix, self._patch)
        return concerned

    def _roll_back_failures(self) -> None:
        """A failed patch's wrapper may lie inside another patch's, so all come off and the sound ones go back on."""
        while any(installation.error and installation.edits for installation in self._installations):
            self._revert()
            for module in list(self._patched.values()):
                self._install(module)
        self._rebind_saved_forwards(None)

    def _revert(self) -> None:
        # Patches that share a function wrapped it in this order.
        for installation in reversed(self._installations):
            installation.revert()

    def _patch_finished_imports(self) -> None:
        """A module that was still executing when we arrived waits for the next chance."""
        pending, self._half_imported = self._half_imported, []
        unfinished = [m for m in pending if getattr(getattr(m, "__spec__", None), "_initializing", False)]
        for module in pending:
            if module not in unfinished:
                self._patch(module)
        self._half_imported += unfinished

    def _has_edits(self) -> bool:
        return any(installation.edits for installation in self._installations)

    @staticmethod
    def _rebind_saved_forwards(model: object) -> None:
        from ..editor import unpatched
        from .references import rebind_saved_forwards

        rebind_saved_forwards(model, unpatched)


registry = Registry(declared_patches(), broken_plugins)
