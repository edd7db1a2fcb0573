import copy
import importlib
import inspect
import itertools

import pytest
import torch
from packaging.version import Version
from torch.utils._pytree import tree_leaves

import compat_patches

from ..stand_in_gpus import on_stand_in_gpus
from .libraries import upstream
from .quantizers import assert_same_tensors, quantize_with_gptq
from .tiny_models import tiny_config, tiny_model

PATCH = "transformers.skip-idle-experts"
EXPERTS, WIDTH = 8, 64
TOP_K = {"num_experts": EXPERTS, "num_local_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
NAMED = {"num_experts": EXPERTS, "d_model": WIDTH, "d_ff": 32}
# A case -> the family, the releases in which it calls idle experts, and its settings.
CASES = {
    "mixtral": ("mixtral", "4.40", "4.52", TOP_K),
    "qwen2_moe": ("qwen2_moe", "4.40", "4.52", {**TOP_K, "shared_expert_intermediate_size": 32}),
    "qwen2_moe normalised": ("qwen2_moe", "4.40", "4.52", {**TOP_K, "norm_topk_prob": True}),
    "qwen3_moe": ("qwen3_moe", "4.51", "4.53", TOP_K),
    "olmoe": ("olmoe", "4.45", "5", TOP_K),
    "flex_olmo": ("flex_olmo", "4.57", "5", TOP_K),
    "nllb_moe": ("nllb-moe", "4.36", "5", NAMED),
    "switch_transformers": ("switch_transformers", "4.36", "4.43", NAMED),
    "gptsan_japanese": ("gptsan-japanese", "4.36", "5", NAMED),
}


def release():
    return Version(upstream("transformers").__version__)


def build(case):
    family, _, _, settings = CASES[case]
    if release() >= Version("5"):
        pytest.skip("transformers 5 fuses its experts")
    config = tiny_config(family, **settings)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    (block,) = [value for name, value in vars(module).items() if name.endswith(("SparseMoeBlock", "SparseMLP"))]
    return (block(config, 32) if family == "nllb-moe" else block(config)).eval()


def is_affected(case):
    _, since, fixed_in, _ = CASES[case]
    return Version(since) <= release() < Version(fixed_in)


def affected(case):
    block = build(case)
    if not is_affected(case):
        pytest.skip(f"in transformers {release()} this block skips idle experts by itself")
    return block


def run(block, x):
    """The block's outputs, and the number of rows in each call of an expert."""
    rows = []
    hooks = [
        expert.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        for expert in block.experts.children()
    ]
    options = {"padding_mask": None} if "padding_mask" in inspect.signature(block.forward).parameters else {}
    outputs = tree_leaves(block(x.clone(), **options))
    for hook in hooks:
        hook.remove()
    return outputs, rows


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_idle_experts_are_skipped_and_nothing_else_changes(case, patches):
    block = affected(case)
    dtypes, shapes = (torch.float32, torch.float16, torch.bfloat16), ((1, 1), (1, 3), (2, 40))
    inputs = [torch.randn(*shape, WIDTH).to(dtype) for dtype, shape in itertools.product(dtypes, shapes)]
    blocks = {dtype: copy.deepcopy(block).to(dtype) for dtype in dtypes}
    patched = [run(blocks[x.dtype], x) for x in inputs]
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    for x, (got, rows) in zip(inputs, patched):
        want, upstream_rows = run(blocks[x.dtype], x)
        assert len(upstream_rows) == EXPERTS
        assert 0 in upstream_rows or x.shape[1] > 1
        assert rows == [count for count in upstream_rows if count]
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_only_blocks_that_call_idle_experts_are_changed(case, patches):
    block = build(case)
    assert hasattr(type(block).forward, "__wrapped__") == is_affected(case)
    assert 0 not in run(block, torch.randn(1, 1, WIDTH))[1]
    (status,) = [status for status in compat_patches.status() if status.id == PATCH]
    assert status.state in ("applied", "not needed")
    assert f"{type(block).__name__}.forward" not in status.reason  # as it is for an unrecognised block


@pytest.mark.parametrize("training", [True, False])  # `from_pretrained` returns a model in eval mode
@pytest.mark.parametrize("case", CASES)
def test_every_expert_gets_a_gradient(case, training, patches):
    block = affected(case).train(training)
    outputs, rows = run(block, torch.randn(1, 1, WIDTH))
    outputs[0].sum().backward()
    assert len(rows) == EXPERTS
    assert all(parameter.grad is not None for parameter in block.experts.parameters())


@pytest.mark.parametrize("case", ["mixtral", "olmoe"])
@torch.no_grad()
def test_a_compiled_block_serves_any_routing_with_one_graph(case, patches):
    block = affected(case)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(block, backend="eager", fullgraph=True)
        for x in torch.randn(3, 1, 2, WIDTH):
            assert torch.equal(compiled(x)[0], block(x)[0])


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_fx_traces_every_expert(family, patches):
    affected(family)
    model, tokens = tiny_model(family, **TOP_K, use_cache=False), torch.randint(3, 64, (1, 5))
    traced = upstream("transformers.utils.fx").symbolic_trace(model, input_names=["input_ids"])
    assert any(f"experts.{EXPERTS - 1}." in str(node.target) for node in traced.graph.nodes)
    assert torch.equal(traced(tokens)["logits"], model(tokens).logits)


@on_stand_in_gpus
def test_gptq_still_quantizes_an_expert_that_no_calibration_token_chose(patches):
    affected("mixtral")
    model = tiny_model("mixtral", num_local_experts=EXPERTS, num_hidden_layers=1, intermediate_size=64).half()
    tokens = torch.randint(3, 64, (1, 2))
    got = quantize_with_gptq(model, tokens)
    patches(COMPAT_PATCHES_DISABLE=PATCH)
    assert_same_tensors(got, quantize_with_gptq(model, tokens))


def test_fused_experts_are_left_alone(patches):
    if release() < Version("5"):
        pytest.skip("experts are fused from transformers 5")
    block = upstream("transformers.models.mixtral.modeling_mixtral").MixtralSparseMoeBlock
    assert block.forward.__code__.co_filename == inspect.getfile(block)
    assert {status.id: status.state for status in compat_patches.status()}[PATCH] == "not needed"
