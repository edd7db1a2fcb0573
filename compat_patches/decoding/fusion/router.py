"""A router in one launch, where its own code takes from six to twenty."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.triton.router import MOST_EXPERTS, MOST_ROWS, Router, Rule
from ...torch_internals import active_modes
from ..agreement import RecordedRouting
from .norm import eps_of
from .probing import Proofs, agree, is_on_one_device, noise, with_noise

_LOGITS, _WEIGHTS, _IDS = range(3)  # as the kernel gives them
_PROBED_ROWS = 24  # enough for a limit on the groups of experts to change some choice


class FusedRouter(NamedTuple):
    router: Router
    own_forward: Callable[..., Any]
    places: tuple[int, ...]  # of what the module returns, among what the kernel gives
    are_wide: tuple[bool, bool]  # whether the logits and the weights are float32, whatever the input's dtype
    top_k_calls: int  # in the module's own code
    is_given_correction: bool  # as its second argument

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shapes = [getattr(each, "shape", None) for each in args[1:]]
        if kwargs or shapes != [self.router.weight.shape[:1]] * self.is_given_correction or not self.takes(args[0]):
            return self.own_forward(*args, **kwargs)
        fused = self._replace(router=self.router._replace(correction=args[1])) if shapes else self
        results = fused.route(args[0])
        return tuple(results[place] for place in self.places)

    def takes(self, x: Tensor) -> bool:
        hidden = self.router.weight.shape[1]
        return x.shape[-1] == hidden and x.numel() <= MOST_ROWS * hidden and not torch.is_autocast_enabled()

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        results = self.router(
            x.reshape(-1, x.shape[-1]), *(torch.float32 if wide else x.dtype for wide in self.are_wide)
        )
        chosen = results[_IDS][:, : self.router.rule.top_k]
        for mode in active_modes():
            if isinstance(mode, RecordedRouting):  # the eager model is to choose the same in its last `topk`
                mode.choices += [chosen[:0]] * (self.top_k_calls - 1) + [chosen]
        return results


def fused_router(module: nn.Module, proofs: Proofs) -> FusedRouter | None:
    children = list(module.children())
    if isinstance(module, (nn.Linear, nn.Embedding)) or len(children) > 2 or any(each._modules for each in children):
        return None
    matrices = [name for name, tensor in _tensors(module).items() if tensor.dim() == 2]
    if len(matrices) != 1 or len(_tensors(module)[matrices[0]]) > MOST_EXPERTS or not is_on_one_device(module):
        return None
    if (proven := proofs.of(module, lambda: _proven(module, matrices[0]))) is None:
        return None
    rule, roles, *forms = proven
    tensors = _tensors(module)
    return FusedRouter(Router(rule, **{role: tensors[name] for role, name in roles.items()}), module.forward, *forms)


def _proven(module: nn.Module, matrix: str) -> tuple[Any, ...] | None:
    """The rule, the name of the tensor for each role, and the last fields of a `FusedRouter`."""
    probe, own = with_noise(module), _tensors(module)
    made_up, (experts, hidden) = _tensors(probe), own[matrix].shape
    sizes = torch.logspace(-1, 0.6, _PROBED_ROWS, device="cpu", dtype=torch.float32) * hidden**-0.5
    x = noise(0, _PROBED_ROWS, hidden) * sizes[:, None]
    given: dict[str, Any] = (
        {"correction": noise(1, experts)} if len(inspect.signature(module.forward).parameters) == 2 else {}
    )
    with RecordedRouting() as routing:
        got = probe(x.clone(), *given.values())
    places = tuple(
        _LOGITS if each.shape[1] == experts else _WEIGHTS if each.is_floating_point() else _IDS for each in got
    )
    results = dict(zip(places, got))
    if len(results) < len(got) or not torch.equal(results[_IDS], routing.choices[-1]):
        return None
    narrow = with_noise(module, torch.bfloat16)(x.bfloat16(), *given.values())
    wide = {place for place, each in zip(places, narrow) if torch.float32 in (each.dtype, own[matrix].dtype)}
    are_wide = (_LOGITS in wide or _LOGITS not in results, _WEIGHTS in wide)

    for rule, roles in _candidates(module, matrix, results[_IDS].shape[1]):
        factor = _factor_of(Router(rule, **given, **{role: made_up[name] for role, name in roles.items()}), x, results)
        if factor is not None:
            # Scores are float32 whatever their logits were, which then follow the weight.
            rounds = own[matrix].dtype is not torch.float32 if rule.shows_scores else not are_wide[0]
            rule = rule._replace(factor=factor, rounds_logits=rounds)
            return rule, roles, places, are_wide, len(routing.choices), bool(given)
    return None


def _factor_of(router: Router, x: Tensor, results: Mapping[int, Tensor]) -> float | None:
    """What the module's weights are of this router's, if that is all that tells them apart. Any order will do."""
    shown, weights, ids = router.choose(router.logits(x))
    factor = float(f"{results[_WEIGHTS].sum() / weights.sum():.5g}")
    got = torch.zeros_like(shown).scatter(1, results[_IDS], results[_WEIGHTS])
    is_same = agree(got, torch.zeros_like(shown).scatter(1, ids, weights * factor))
    return factor if is_same and agree(results.get(_LOGITS, shown), shown, sums=True) else None


def _candidates(module: nn.Module, matrix: str, top_k: int) -> Iterator[tuple[Rule, dict[str, str]]]:
    """Each rule that the module's tensors and settings allow, with the name of the tensor for each role."""
    tensors = _tensors(module)
    hidden, roles = tensors.pop(matrix).shape[1], {"weight": matrix}
    if (bias := matrix.removesuffix("weight") + "bias") in tensors:
        roles["bias"] = bias
    norms = [(0.0, 1.0)]
    if eps := next(filter(None, map(eps_of, module.children())), None):
        roles["gain"] = next(name for name, tensor in tensors.items() if tensor.shape == (hidden,))
        norms = [(eps, hidden**-0.5), (eps, 1.0)]
    groups, kept = (
        getattr(module, "num_group", None) or getattr(module, "n_group", 1),
        getattr(module, "topk_group", 1),
    )
    groupings = [(groups, kept, True), (groups, kept, False)] if groups and kept and kept < groups else []
    others = [name for name in tensors if name not in roles.values()]
    choices = itertools.product(
        itertools.permutations(("correction", "scales"), len(others)),
        [(1, 1, False), *groupings],
        norms,
        *[(False, True)] * 3,
    )
    for their_roles, grouping, norm, shows_scores, is_sigmoid, is_raw in choices:
        rule = Rule(top_k, is_sigmoid, not is_raw, 1.0, *grouping, *norm)._replace(shows_scores=shows_scores)
        yield rule, {**roles, **dict(zip(their_roles, others))}


def _tensors(module: nn.Module) -> dict[str, Any]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
