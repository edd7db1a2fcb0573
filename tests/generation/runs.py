"""Calls `generate`, and holds what comes out against transformers' own steps."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import modeling_utils

from compat_patches.decoding import step
from compat_patches.patches.probes.tiny import TOKENS, assert_logits
from compat_patches.patches.transformers.generation import attachment, hooks
from tests.conftest import GPUS
from tests.loading.checkpoints import DEVICE, make

HAS_ATTENTION_INTERFACE = hasattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS")  # from transformers 4.48
STEPS = 40 if GPUS else 4
PROMPT = TOKENS[: 2 if GPUS else 1, :11].to(DEVICE)


def load(folder, family="llama", method="awq", options=(), **settings):
    sizes = {"num_key_value_heads": 1} if family == "llama" else {}
    model = make(folder, method, family, **{**sizes, **settings}).load(**dict(options))
    for buffer in () if GPUS else model.buffers():
        buffer.data = buffer.clone()  # in a mapped file it is not aligned, as it would be on a GPU
    return model


def generate(model, prompt=PROMPT, steps=STEPS, **options):
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
    usual = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(input_ids=prompt, **{**lengths, **usual, **outputs, **options})


def last_step():
    return attachment.latest_status().of_last_step()


def last_fusion():
    return attachment.latest_status().of_fusion()


def kept_steps(model):
    return [step for _, step in model._decoding.runner.steps._kept]


def eagerly():
    return mock.patch.object(hooks, "_has_packed_layers", lambda model: False)


@contextmanager
def counting_replays():
    """Yields a list with the thread of each step that a graph served."""
    replays, commit = [], step.Step.commit
    with mock.patch.object(step.Step, "commit", lambda *args: replays.append(threading.get_ident()) or commit(*args)):
        yield replays


def eager_run(model, out, prompt=PROMPT, **options):
    """The eager model's output when it is made to write the same text."""

    def force(text, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, out.sequences[:, text.shape[1], None], 0.0)

    with eagerly():
        return generate(model, prompt, len(out.logits), **{**options, "logits_processor": [force], "do_sample": False})


def assert_same_logits(out, eager, limit=0.01):
    got, expected = (torch.stack(each.logits, 1).float().cpu() for each in (out, eager))
    if got.shape[:2].numel() < 16:  # too few to excuse any as a near tie in a router
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < limit
    else:
        assert_logits(got, expected, "generate's steps", limit)


def check_fast(model, prompt=PROMPT, steps=STEPS, limit=0.01, eager_steps=0, **options):
    """Every step after the prompt must replay a graph, and give the eager model's logits."""
    with counting_replays() as replays:
        out = generate(model, prompt, steps, **options)
    assert len(replays) == steps - 1 - eager_steps, last_step()
    assert_same_logits(out, eager_run(model, out, prompt, **options), limit)
    return out


def check_eager(model, reason, **options):
    """No step may replay a graph, and the note must say why."""
    attachment.latest_status().note(None)
    with counting_replays() as replays:
        out = generate(model, **options)
    assert not replays
    assert reason in last_step()
    with eagerly():
        assert torch.equal(out.sequences, generate(model, **options).sequences)
    return out


def needs_transformers(release):
    from packaging.version import Version
    from transformers import __version__

    return pytest.mark.skipif(Version(__version__) < Version(release), reason=f"needs transformers {release}")


def load_kind(folder, kind):
    """A "dense", an "moe" or a "hybrid" model."""
    family, settings = {"dense": ("llama", {}), "moe": ("mixtral", {}), "hybrid": ("qwen3_5_text", HYBRID)}[kind]
    return load(folder, family, **settings)


def assert_close(got, expected, limit=0.01):
    """For [sequences, tokens, width] tensors."""
    assert got.shape == expected.shape and got.dtype == expected.dtype
    outs = [SimpleNamespace(logits=each.unbind(1)) for each in (got, expected)]
    assert_same_logits(*outs, limit)


HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "head_dim"), 32),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
MOE = pytest.param("moe", marks=pytest.mark.gpu)  # the interpreter is slow
KINDS = ["dense", MOE, pytest.param("hybrid", marks=needs_transformers("5.17"))]
