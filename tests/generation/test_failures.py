"""A capture that fails, or whose graph is wrong, costs time and nothing else."""

from contextlib import nullcontext

import pytest
import torch

from compat_patches.decoding import agreement, tracing
from compat_patches.engine import messages
from compat_patches.kernels.interface import Unavailable
from compat_patches.kernels.triton import attention
from compat_patches.kernels.triton.runtime import launcher
from compat_patches.patches.probes.tiny import TOKENS
from tests.loading.checkpoints import DEVICE

from .runs import PROMPT, check_eager, check_fast, counting_replays, eagerly, generate, load


def fail_during_capture(monkeypatch, failure):
    """The failure comes in the middle of the model's step, when the graph is open."""
    attend = tracing.Tracer._attend
    monkeypatch.setattr(
        tracing.Tracer, "_attend", lambda self, *args: failure() if self.guard.recorder else attend(self, *args)
    )


def raising(error):
    def fail():
        raise error

    return fail


def test_ctrl_c_during_a_capture(model, monkeypatch):
    with monkeypatch.context() as during:
        fail_during_capture(during, raising(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            generate(model)
    check_fast(model, steps=2)


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (raising(torch.cuda.OutOfMemoryError()), "too little memory"),
        (raising(RuntimeError("a fault")), "failed with RuntimeError: a fault"),
        pytest.param(torch.cuda.synchronize, "capturing its step failed", marks=pytest.mark.gpu),
    ],
)
def test_a_failed_capture_warns_once_and_generation_goes_on(model, monkeypatch, failure, reason):
    monkeypatch.setattr(messages, "_warned", set())
    fail_during_capture(monkeypatch, failure)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        check_eager(model, reason, steps=3)
        generate(model, steps=3, do_sample=True)
    assert sum("compat_patches" in str(each.message) for each in caught) == 1
    torch.cuda.empty_cache()


@pytest.mark.parametrize("error", [RuntimeError("a fault"), torch.cuda.OutOfMemoryError()])
@pytest.mark.filterwarnings("ignore:compat_patches")
def test_a_passing_failure_does_not_leave_the_model_eager(model, monkeypatch, error):
    with monkeypatch.context() as during:
        fail_during_capture(during, raising(error))
        check_eager(model, "because", steps=2)
    check_fast(model, steps=3)


@pytest.mark.filterwarnings("ignore:compat_patches")
def test_a_lasting_failure_is_tried_ever_less_often(model, monkeypatch):
    attempts = []
    fail_during_capture(monkeypatch, lambda: attempts.append(1) or 1 / 0)
    generate(model, steps=27)
    assert len(attempts) == 5  # after 0, 1, 4 and 16 more eager steps


@pytest.mark.parametrize("spoilt", [0, 3])
def test_a_graph_that_is_wrong_for_one_sequence_is_dropped(model, monkeypatch, spoilt):
    attend, factors = attention.attend, torch.ones(4, 1, 1, dtype=torch.float16, device=DEVICE)
    factors[spoilt] = 2
    monkeypatch.setattr(attention, "attend", lambda *args: attend(*args) * factors)
    check_eager(model, "off the eager model's", prompt=TOKENS[:, :10].reshape(4, 5).to(DEVICE), steps=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_wrong_logit_is_a_mismatch_and_a_banned_token_is_not(dtype):
    want = torch.randn(3, 2, 50_000)
    want[..., 5], want[..., 9] = -torch.inf, 2.0
    agreement.check_logits(want * 1.001, want, [2, 2, 2], dtype, want.clone)
    for wrong in (0, torch.nan, -torch.inf):
        got = want.clone()
        got[2, 1, 9] = wrong
        agreement.check_logits(got, want, [2, 2, 1], dtype, want.clone)  # there it pads the batch
        with pytest.raises(agreement.LogitsMismatch):
            agreement.check_logits(got, want, [2, 2, 2], dtype, want.clone)


@pytest.mark.parametrize(("error", "own", "agrees"), [(0.3, 0.2, True), (0.3, 0.1, False), (0.9, 0.9, False)])
def test_a_model_that_amplifies_rounding_gets_a_wider_limit(error, own, agrees):
    want = torch.randn(1, 2, 100)
    with nullcontext() if agrees else pytest.raises(agreement.LogitsMismatch):
        agreement.check_logits(want * (1 + error), want, [2], torch.bfloat16, lambda: want * (1 + own))


@pytest.mark.parametrize(("errors", "agrees"), [([0, 0.3, 0, 0], True), ([0.3, 0.3, 0, 0], False), ([0.2] * 4, False)])
def test_one_sensitive_token_excuses_only_one(errors, agrees):
    want = torch.randn(2, 2, 100)
    got, rounded = (want * (1 + torch.tensor(each).reshape(2, 2, 1)) for each in (errors, [0, 0, 0, 0.5]))
    with nullcontext() if agrees else pytest.raises(agreement.LogitsMismatch):
        agreement.check_logits(got, want, [2, 2], torch.bfloat16, lambda: rounded)


def test_another_rounding_moves_the_logits_by_little(model):
    with torch.no_grad(), eagerly():
        want = model(PROMPT).logits.float()
        with agreement.OtherRounding():
            got = model(PROMPT).logits.float()
    assert 0 < (got - want).norm() / want.norm() < 0.005


@pytest.mark.slow
def test_a_tie_in_a_router_is_no_mismatch(tmp_path, monkeypatch):
    """Every expert gets the same score, and the graph breaks the tie otherwise than torch does."""
    from compat_patches.decoding.fusion import routing

    def last_wins(scores, k):
        values, indices = top_k(scores.flip(-1), k)
        return values, scores.shape[-1] - 1 - indices

    model, top_k = load(tmp_path, "mixtral", num_local_experts=8), routing.top_k
    for name, router in model.named_parameters():
        if name.endswith("gate.weight"):
            router.data.zero_()
    monkeypatch.setattr(routing, "top_k", last_wins)
    with counting_replays() as replays:
        generate(model, PROMPT[:1].expand(5, -1), steps=2)
    assert len(replays) == 1


@pytest.mark.parametrize(("dropped", "is_replayed"), [("rms_norm_kernel", True), ("attention_kernel", False)])
def test_the_next_best_runs_in_place_of_a_dropped_kernel(model, monkeypatch, dropped, is_replayed):
    def launch(device, kernel, *args):
        if kernel.name == dropped:
            raise Unavailable("it disagrees with its reference")
        own_launch(device, kernel, *args)

    own_launch = launcher.Device.launch
    monkeypatch.setattr(launcher.Device, "launch", launch)
    check_fast(model, steps=3) if is_replayed else check_eager(model, "disagrees with its reference", steps=3)
