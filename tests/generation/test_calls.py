"""The ways of calling `generate` that a graph serves, and those that it leaves to the eager model."""

import copy
import pickle

import pytest
import torch
import transformers

import compat_patches
from compat_patches.decoding import status
from compat_patches.decoding.step import Step
from compat_patches.engine import messages
from compat_patches.patches.probes.tiny import TOKENS, tiny_model, tiny_tokenizer
from compat_patches.patches.transformers.generation import cache_adapter
from tests.loading.checkpoints import DEVICE

from .runs import (
    HAS_ATTENTION_INTERFACE,
    PROMPT,
    STEPS,
    assert_same_logits,
    check_eager,
    check_fast,
    counting_replays,
    eager_run,
    eagerly,
    generate,
    kept_steps,
    load,
)


def keys_of(cache):
    return cache.layers[0].keys if "layers" in vars(cache) else cache.key_cache[0]


def test_a_left_padded_batch(model, route):
    prompt = TOKENS[:, :9].to(DEVICE)
    check_fast(model, prompt, attention_mask=(torch.arange(9) >= torch.tensor([[0], [6]])).long().to(DEVICE))


def test_one_graph_serves_other_lengths_and_repeats_its_tokens(model):
    first = check_fast(model)
    (graph,) = kept_steps(model)
    check_fast(model, PROMPT[:, :5])
    assert torch.equal(torch.stack(generate(model).logits), torch.stack(first.logits))
    assert kept_steps(model) == [graph]


def test_sampling_draws_the_same_random_numbers_as_without_us(model):
    torch.manual_seed(1)
    with counting_replays() as replays:
        fast, after = generate(model, steps=4, do_sample=True, top_p=0.9), torch.rand(4, device=DEVICE)
    torch.manual_seed(1)
    with eagerly():
        assert torch.equal(generate(model, steps=4, do_sample=True, top_p=0.9).sequences, fast.sequences)
    assert len(replays) == 3 and torch.equal(after, torch.rand(4, device=DEVICE))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cache_grows_with_the_text(tmp_path, monkeypatch, family):
    monkeypatch.setattr(cache_adapter, "_MIN_ROOM", 2)
    check_fast(load(tmp_path, family, **{"sliding_window": 6} if family == "mistral" else {}), steps=STEPS + 2)


def test_memory_follows_the_text_and_not_max_new_tokens(model):
    cache, held = transformers.DynamicCache(), []

    def stop_soon(text, scores):
        held.append(keys_of(cache).untyped_storage().nbytes() / keys_of(cache)[:, :, 0].nbytes)
        return torch.full((len(text),), len(held) == 3, device=DEVICE)

    generate(model, steps=10**6, past_key_values=cache, stopping_criteria=[stop_soon])
    assert PROMPT.shape[1] + 3 < max(held) < 300


def test_the_callers_cache_is_good_for_the_next_turn(model):
    turns = []
    for how in (counting_replays, eagerly):
        cache = transformers.DynamicCache()
        with how():
            out = generate(model, steps=3, past_key_values=cache)
            assert out.past_key_values is cache and cache.get_seq_length() == PROMPT.shape[1] + 2
            assert keys_of(cache).untyped_storage().nbytes() == keys_of(cache).nbytes
            generate(model, PROMPT[:, 2:6], steps=2)  # another conversation, on the same graph
            turns.append(generate(model, torch.cat([out.sequences, PROMPT], 1), 3, past_key_values=cache))
    assert_same_logits(*turns)


def test_a_step_begun_ahead_of_the_end_leaves_no_trace(model, monkeypatch):
    starts, start = [], Step.launch
    monkeypatch.setattr(Step, "launch", lambda *args: starts.append(1) or start(*args))
    stops = [lambda text, scores: torch.full((len(text),), text.shape[1] == PROMPT.shape[1] + 3, device=DEVICE)]
    out = generate(model, steps=30, stopping_criteria=stops, past_key_values=transformers.DynamicCache())
    assert len(starts) == 3  # the steps for the second and third tokens, and one too many
    prompt = torch.cat([out.sequences, PROMPT[:, :2]], 1)
    resumed = generate(model, prompt, 2, past_key_values=out.past_key_values)
    assert_same_logits(resumed, eager_run(model, resumed, prompt))


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 6])
def test_cudnn_plans_no_attention_for_a_packed_model_and_the_logits_agree(model, padding):
    mask = (torch.arange(PROMPT.shape[1]) >= torch.tensor([[0], [padding]])).long().to(DEVICE)
    before = torch.nn.functional.scaled_dot_product_attention
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = generate(model, steps=2, attention_mask=mask, num_beams=2)
    operators = [event.name for event in profile.events() if "scaled_dot_product" in event.name]
    assert operators and not any("cudnn" in name for name in operators)
    assert torch.nn.functional.scaled_dot_product_attention is before
    with eagerly():
        assert_same_logits(out, generate(model, steps=2, attention_mask=mask, num_beams=2))


def test_a_pipeline_with_a_streamer(model, capsys):
    tokenizer = tiny_tokenizer()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "return_full_text": False}
    with counting_replays() as replays:
        (answer,) = pipeline("Hello", streamer=transformers.TextStreamer(tokenizer, skip_prompt=True), **options)
    assert len(replays) == 3 and answer["generated_text"] in capsys.readouterr().out
    with eagerly():
        assert pipeline("Hello", **options) == [answer]


def test_inference_mode_then_not(model):
    with torch.inference_mode():
        check_fast(model)
    check_fast(model)


def test_a_prompt_of_embeddings(model):
    embedded = {"inputs_embeds": model.get_input_embeddings()(PROMPT), "min_new_tokens": 3, "max_new_tokens": 3}
    with counting_replays() as replays:
        fast = model.generate(**embedded, do_sample=False)
    with eagerly():
        assert len(replays) == 2 and torch.equal(fast, model.generate(**embedded, do_sample=False))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"output_attentions": True}, "output_attentions is set"),
        ({"use_cache": False}, "without a KV cache"),
    ],
)
def test_what_a_graph_cannot_do_runs_eagerly_and_status_says_why(tmp_path, options, reason):
    model = load(tmp_path, options={"attn_implementation": "eager"} if HAS_ATTENTION_INTERFACE else {})
    out = check_eager(model, reason, prompt=PROMPT[:1], steps=3, **options)
    assert reason in next(each.reason for each in compat_patches.status() if each.id == "transformers.fast-generate")
    for name in ("hidden_states", "attentions"):
        assert len(out.get(name, ())) == (3 if f"output_{name}" in options else 0)
    check_fast(model, steps=20 if DEVICE != "cpu" else 3)


def test_with_the_patch_off_nothing_is_replayed(model, patches):
    patches(COMPAT_PATCHES_DISABLE="transformers.fast-generate")
    with counting_replays() as replays:
        generate(model)
    assert not replays


def test_an_unquantized_model_is_untouched():
    model = tiny_model().to(DEVICE)
    attributes = set(vars(model))
    with counting_replays() as replays:
        generate(model)
    assert not replays and "_decoding" not in vars(model).keys() - attributes


@pytest.mark.slow
def test_the_model_keeps_its_modules_and_tensors_and_can_be_copied(model):
    modules, tensors = dict(model.named_modules()), copy.deepcopy(model.state_dict())
    out = check_fast(model)
    assert dict(model.named_modules()) == modules
    torch.testing.assert_close(model.state_dict(), tensors, rtol=0, atol=0)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(generate(duplicate, steps=2).sequences, out.sequences[:, : PROMPT.shape[1] + 2])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"output_hidden_states": True}, "from one forward pass"), ({"use_cache": False}, "Pass `use_cache=True`")],
)
def test_slow_steps_add_up_to_a_warning_with_the_remedy(model, options, remedy, monkeypatch):
    monkeypatch.setattr(status, "_STEPS_BEFORE_A_WARNING", 2)
    monkeypatch.setattr(messages, "_warned", set())
    with pytest.warns(RuntimeWarning, match=remedy):
        generate(model, PROMPT[:1], steps=4, **options)
