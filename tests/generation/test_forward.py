"""Plain calls of a model without gradients: prompts, scoring, and a user's own loop over a cache."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

from compat_patches.decoding import payoff, prompts, runner
from compat_patches.decoding.step import Step
from compat_patches.kernels.device import gpu_info
from compat_patches.patches.probes.tiny import tiny_model
from compat_patches.patches.transformers.generation.frontend import parameters_of
from compat_patches.patches.transformers.generation.recurrent import states_of
from tests.conftest import GPUS
from tests.loading.checkpoints import DEVICE

from .runs import (
    HYBRID,
    KINDS,
    MOE,
    STEPS,
    assert_close,
    assert_same_logits,
    counting_replays,
    eager_run,
    eagerly,
    generate,
    kept_steps,
    last_step,
    load,
    load_kind,
    needs_transformers,
)

pytestmark = pytest.mark.usefixtures("prompts_at_once")
CACHE = "cache" if "cache" in parameters_of(transformers.LlamaModel.forward) else "past_key_values"
LONG = 300 if GPUS else 19


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def gpu_bound(monkeypatch):
    """Every prompt is too long for a graph."""
    if gpu_info(torch.device(DEVICE)).capability < (8, 0):
        pytest.skip("long prompts stay eager on this card")
    monkeypatch.setattr(prompts, "_LAUNCHING_A_LAYER", 0)
    monkeypatch.setattr(prompts, "_CHECKING_AN_EXPERT", 0)


def text(sequences, tokens):
    return torch.randint(3, 100, (sequences, tokens), device=DEVICE)


def empty_cache(model):
    return transformers.DynamicCache(
        **{"config": model.config} if "config" in parameters_of(transformers.DynamicCache) else {}
    )


def check_call(model, *args, replays=1, **kwargs):
    with counting_replays() as replayed:
        out = model(*args, **kwargs)
    assert len(replayed) == replays, last_step()
    with eagerly():
        expected = model(*args, **kwargs)
    assert type(out) is type(expected) and out.keys() == expected.keys()
    name, mask = "logits" if "logits" in out else "last_hidden_state", kwargs.get("attention_mask")
    assert_close(*(each[name] if mask is None else each[name][mask.bool()][None] for each in (out, expected)))
    return out, expected


def own_loop(model, tokens, widths, cache=None):
    """Feeds the tokens in pieces of these widths."""
    cache, logits = empty_cache(model) if cache is None else cache, []
    for piece in tokens.split(widths, 1):
        logits.append(model(piece, **{CACHE: cache}, use_cache=True).logits)
    return torch.cat(logits, 1), cache


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_users_own_loop(tmp_path, kind):
    model, widths = load_kind(tmp_path, kind), [5, *[1] * (STEPS - 1), 3, 1]
    tokens = text(2 if GPUS else 1, sum(widths))
    with counting_replays() as replays:
        got, cache = own_loop(model, tokens, widths)
    assert len(replays) == len(widths), last_step()
    with eagerly():
        assert_close(got, own_loop(model, tokens, widths)[0])
    assert cache.get_seq_length() == sum(widths)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_scoring_a_padded_batch_with_a_loss(tmp_path, kind):
    model, tokens = load_kind(tmp_path, kind), text(3 if GPUS else 2, 19)
    mask = torch.ones_like(tokens)
    mask[0, :4] = mask[1, 15:] = 0
    labels = tokens.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    out, expected = check_call(model, tokens, attention_mask=mask, labels=labels, use_cache=False)
    assert abs(out.loss - expected.loss) < 0.02


@needs_transformers("4.57")
@pytest.mark.gpu
def test_one_graph_serves_shorter_prompts_and_overwrites_no_result(model):
    first, expected = check_call(model.model, text(1, 14))
    for width in (9, 5):
        check_call(model.model, text(1, width))
    assert len(kept_steps(model.model)) == 1
    assert_close(first.last_hidden_state, expected.last_hidden_state)
    assert_close(*(each[CACHE].layers[1].keys[0] for each in (first, expected)))
    assert type(model.model(text(1, 9), return_dict=False)) is tuple


@needs_transformers("5.17")
@pytest.mark.slow
@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_hybrids_prompt_leaves_the_states_that_its_own_code_would(tmp_path, family, is_long, request):
    if is_long:
        request.getfixturevalue("gpu_bound")
    model = load(tmp_path, family, **{**HYBRID, "linear_num_value_heads": 4, "mlp_only_layers": [0, 1]})
    for width in (7, 5, 2):  # one graph pads them all, and the last is shorter than the convolution
        tokens = text(2, width)
        mask = torch.ones_like(tokens)
        mask[0, : width // 2] = 0
        got, expected = (each[CACHE] for each in check_call(model.model, tokens, attention_mask=mask, use_cache=True))
        assert vars(got.layers[0]).keys() == vars(expected.layers[0]).keys() and got.get_seq_length() == width
        for own, wanted in zip(states_of(got), states_of(expected), strict=True):
            assert (own.shape, own.dtype) == (wanted.shape, wanted.dtype)
            assert (own - wanted).double().norm() <= 0.01 * wanted.double().norm()
    assert len(kept_steps(model.model)) == 1


@needs_transformers("5.17")
def test_a_hybrids_prompt_stays_eager_unless_every_recurrent_layer_is_fused(tmp_path):
    model = load_kind(tmp_path, "hybrid")
    model.model.layers[0].linear_attn.activation = "relu"
    check_call(model.model, text(1, 5), replays=0)
    assert "one token at a time" in last_step()


def test_embeddings_in_place_of_tokens(model):
    check_call(model, inputs_embeds=model.get_input_embeddings()(text(1, 5)), use_cache=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"), [("mistral", {"sliding_window": 7}), pytest.param("qwen3", {}, marks=pytest.mark.gpu)]
)
def test_generates_prompt_and_its_next_turn(tmp_path, family, settings, route):
    if route == "general" and not GPUS:
        pytest.skip("the fused route runs all of its code")
    model, prompt = load(tmp_path, family, **settings), text(1, LONG)
    with counting_replays() as replays:
        first = generate(model, prompt, 2, **{CACHE: (cache := empty_cache(model))})
        longer = torch.cat([first.sequences, text(1, 18)], 1)
        second = generate(model, longer, 2, **{CACHE: cache})
    assert len(replays) == 4, last_step()
    assert_same_logits(first, eager_run(model, first, prompt))
    assert_same_logits(second, eager_run(model, second, longer))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", MOE])
def test_a_long_prompt_runs_on_the_fused_kernels_without_a_graph(tmp_path, kind, gpu_bound):
    model = load_kind(tmp_path, kind)
    for shape in ((1, LONG), (2, 5)):
        check_call(model, text(*shape), use_cache=False)
    assert len(kept_steps(model.model)) == 1 and "on the fused kernels" in last_step()
    got, _ = own_loop(model, tokens := text(1, 9), [6, 3])
    with eagerly():
        assert_close(got, model(tokens).logits)


@pytest.mark.gpu
def test_a_long_prompts_shadow_keeps_no_weight_alive(tmp_path, gpu_bound):
    model = load(tmp_path)
    gc.collect()
    gc.disable()
    try:
        check_call(model, text(1, 5), use_cache=False)
        mortals = list(map(weakref.ref, (*model.parameters(), *model.buffers())))
        del model
        assert not any(each() is not None for each in mortals)
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_cache_that_is_cropped_or_copied_keeps_what_the_user_has_seen(model):
    tokens = text(1, 9)
    _, cache = own_loop(model, tokens[:, :7], [5, 1, 1])
    seen = next(iter(cache))[0] if hasattr(cache, "layers") else cache.key_cache[0]
    before, fork = seen.clone(), copy.deepcopy(cache)
    cache.crop(-2)
    cropped, forked = own_loop(model, tokens[:, 7:], [1, 1], cache)[0], own_loop(model, tokens[:, 7:], [1, 1], fork)[0]
    assert torch.equal(seen, before)
    with eagerly():
        assert_close(forked, model(tokens).logits[:, 7:])
        assert_close(cropped, model(torch.cat([tokens[:, :5], tokens[:, 7:]], 1)).logits[:, 5:])


@pytest.mark.gpu
def test_a_loops_cache_is_freed_with_its_last_reference(model):
    _, cache = own_loop(model, text(1, 7), [5, 1, 1])
    keys = next(iter(cache))[0] if hasattr(cache, "layers") else cache.key_cache[0]
    memory = weakref.ref(keys.untyped_storage())
    del cache, keys
    assert memory() is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", MOE])
def test_a_change_between_calls_is_followed(tmp_path, kind):
    model, tokens, kept = load_kind(tmp_path, kind), text(1, 2), []
    for _ in range(2):
        model(tokens, use_cache=False)
    for name, layer in model.named_modules():
        if hasattr(layer, "scales") and (kind == "dense" or ".experts." in name):
            kept.append(layer.scales)  # so the old graph could still run
            layer.scales = layer.scales * 2
    check_call(model, tokens, use_cache=False)
    calls = []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    check_call(model, tokens, use_cache=False, replays=0)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]])}, "may pack several texts"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4).half()}, "do not fit"),
        pytest.param({"is_causal": False}, "is given is_causal", marks=needs_transformers("5.17")),
    ],
)
def test_a_call_that_asks_for_more_is_the_models_own(model, options, reason):
    tokens, options = (
        text(1, 4),
        {name: each.to(DEVICE) if torch.is_tensor(each) else each for name, each in options.items()},
    )
    got = model(tokens, use_cache=False, **options).logits
    assert reason in last_step()
    with eagerly():
        assert torch.equal(got, model(tokens, use_cache=False, **options).logits)


def test_gradients_and_unquantized_models_are_left_alone(model):
    dense = tiny_model().to(DEVICE)
    with counting_replays() as replays:
        dense(text(1, 4))
        with torch.enable_grad():
            assert model(text(1, 4)).logits.requires_grad
    assert not replays and "_decoding" not in vars(dense.model)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.model])
@pytest.mark.gpu  # only for the time that it takes
def test_torch_compile_still_traces_a_whole_model(part):
    model, tokens = part(tiny_model().to(DEVICE)), text(1, 4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(tokens, use_cache=False)[0], model(tokens, use_cache=False)[0])


@pytest.mark.gpu
def test_a_few_calls_take_no_graph_and_varied_lengths_take_one(model, monkeypatch):
    captures, capture = [], Step.capture
    monkeypatch.setattr(payoff, "PROMPT_PATIENCE", 3)
    monkeypatch.setattr(Step, "capture", lambda *args: captures.append(1) or capture(*args))
    for call, width in enumerate((5, 12, 7, 6, 4, 15)):
        model(text(1, width), use_cache=False)
        assert len(captures) == (call >= 4)


@pytest.mark.slow
@pytest.mark.parametrize("is_costly", [False, True])
def test_prompts_get_a_narrower_graph_only_where_the_padding_costs_time(tmp_path, is_costly, monkeypatch):
    model, widths, launch = load(tmp_path, num_hidden_layers=1), [], Step.launch
    model(text(1, 12), use_cache=False)
    monkeypatch.setattr(payoff, "PROMPT_PATIENCE", 1)
    monkeypatch.setattr(runner, "is_costly_to_double", lambda batch: is_costly)
    monkeypatch.setattr(Step, "launch", lambda *args: widths.append(args[1].padded_width) or launch(*args))
    for _ in range(3):
        check_call(model, text(1, 5), use_cache=False)
    assert widths == [16, *[8 if is_costly else 16] * 2]
