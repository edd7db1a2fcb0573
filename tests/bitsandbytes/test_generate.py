"""Fast `generate` and a training step, on bitsandbytes' layers."""

import pytest
import torch

from compat_patches.kernels.triton.matmul.merged import MergedLinear
from compat_patches.patches.probes.tiny import TOKENS
from tests.conftest import GPUS
from tests.generation.conftest import graphs  # noqa: F401
from tests.generation.runs import check_eager, check_fast, last_fusion

from .layers import DEVICE, upstreams_products
from .models import INT8, NF4, can_load, layers_of, quantized, saved

pytestmark = can_load
STEPS = 40 if GPUS else 3
both_kinds = pytest.mark.parametrize("settings", [NF4, INT8], ids=["nf4", "int8"])


def small(folder, settings=NF4, family="llama", dtype=torch.float16):
    return quantized(saved(folder, family, num_hidden_layers=1), settings, dtype)


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def counting(monkeypatch, kind, method):
    callers, original = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda self, *args: callers.append(self) or original(self, *args))
    return callers


@both_kinds
def test_generate_replays_and_merges(settings, tmp_path, monkeypatch):
    merged = counting(monkeypatch, MergedLinear, "__call__")
    check_fast(small(tmp_path, settings), steps=STEPS)
    assert len(set(merged)) == 2


@both_kinds
def test_pefts_own_lora_layers_are_fused(settings, tmp_path):
    model = with_lora(small(tmp_path, settings))
    assert type(model.base_model.model.model.layers[0].self_attn.q_proj).__module__ == "peft.tuners.lora.bnb"
    check_fast(model, steps=STEPS)
    assert "3 LoRA layers" in last_fusion()


def test_a_float32_model_that_computes_in_16_bits(tmp_path):
    """As `prepare_model_for_kbit_training` leaves it."""
    check_fast(small(tmp_path, {**NF4, "bnb_4bit_compute_dtype": "float16"}, dtype=torch.float32), steps=STEPS)


def test_a_float32_computation_stays_upstreams(tmp_path):
    check_eager(small(tmp_path, dtype=torch.float32), "upstream's kernel", steps=STEPS)


def test_a_graph_notices_new_scales(tmp_path):
    model = small(tmp_path)
    before = check_fast(model, steps=STEPS)
    state = layers_of(model)["model.layers.0.mlp.up_proj"].weight.quant_state
    state.offset = state.offset * 3
    assert not torch.equal(check_fast(model, steps=STEPS).logits[-1], before.logits[-1])


@both_kinds
def test_an_moe_model(settings, tmp_path):
    check_fast(small(tmp_path, settings, "qwen3_moe"), steps=STEPS)


@pytest.mark.slow
def test_a_training_step_gives_bitsandbytes_gradients(tmp_path, patches):
    model, tokens = with_lora(small(tmp_path)).train(), TOKENS[:1, :8].to(DEVICE)
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def gradients(runs_upstream):
        with upstreams_products() as upstream:
            loss = model(tokens, labels=tokens).loss
        assert upstream.called == runs_upstream
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])

    ours = gradients(False)
    patches(COMPAT_PATCHES_DISABLE="bitsandbytes.fast-kernel")
    theirs = gradients(True)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
