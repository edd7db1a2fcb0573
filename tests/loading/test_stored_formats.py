"""Each way to store a weight against its float64 values, through a whole load and a save."""

import copy
import pickle

import pytest
import torch
import transformers

from compat_patches.engine.settings import active
from compat_patches.patches.probes.tiny import TOKENS, assert_logits, logits
from tests.oracle import TOLERANCE, relative_error
from tests.patches.libraries import upstream
from tests.writers import auto_round, compressed_tensors, gptq, hqq

from .checkpoints import DEVICE, Checkpoint, make_with

OLD_3_BITS = (0x24924924, 0x92492492, 0x49249249)


def by_gptqmodel(release, **options):
    return gptq(meta={"quantizer": [f"gptqmodel:{release}"]}, **options)


WRITERS = {
    "compressed-tensors": compressed_tensors(),
    "compressed-tensors-asymmetric-act-order": compressed_tensors(symmetric=False, act_order=True),
    "compressed-tensors-8-bits-by-channel": compressed_tensors(8, -1, symmetric=False),
    "compressed-tensors-int8-zeros": compressed_tensors(symmetric=False, int8_zeros=True),
    "compressed-tensors-two-groups": compressed_tensors(eight_bits="down_proj"),
    "auto-round-mixed": auto_round(eight_bits="k_proj"),
    "auto-round-borrowing": auto_round(sym=False, word_offsets=[0x11111111]),
    "auto-round-no-offset": auto_round("auto_round", sym=False, offset=0),
    **{f"hqq-{bits}-bits": hqq(bits) for bits in (1, 2, 3, 4, 8)},
    "hqq-axis-0": hqq(3, axis=0),
    "gptq-symmetric-zeros-as-they-are": gptq(sym=True, offset=0),
    "gptqmodel-borrowing": by_gptqmodel("4.2.5", bits=2, word_offsets=[0x55555555]),
    "gptqmodel-old-3-bits": by_gptqmodel("6.0.3", bits=3, word_offsets=OLD_3_BITS),
    "gptqmodel-old-3-bits-unsigned": gptq(3, sym=True, word_offsets=OLD_3_BITS),
    "gptqmodel-new-3-bits": by_gptqmodel("7.0.0", bits=3, sym=True),
}
NEW = ["compressed-tensors", "auto-round-mixed", "hqq-4-bits"]


@pytest.mark.parametrize("kind", WRITERS)
def test_every_layer_holds_its_exact_weight_and_saves_the_same_bytes(kind, tmp_path, monkeypatch):
    exact = {}
    checkpoint = make_with(WRITERS[kind], tmp_path / "read", exact=exact, num_hidden_layers=1)
    with monkeypatch.context() as during:
        during.setattr(active, "kernels", "triton")  # which also asks for our loader
        model = checkpoint.load()
    assert len(exact) == 7
    for name, weight in exact.items():
        layer, x = model.get_submodule(name), torch.randn(3, weight.shape[1], device=DEVICE).half()
        assert torch.equal(layer.packed_weight().dequantize(torch.float64).T.cpu(), weight), name
        assert relative_error(layer(x).cpu(), x.cpu().double() @ weight.T) < TOLERANCE[torch.float16]

    model.save_pretrained(tmp_path / "saved")
    saved = Checkpoint(tmp_path / "saved", checkpoint.expected)
    torch.testing.assert_close(saved.tensors(), checkpoint.tensors(), rtol=0, atol=0)
    saved.check()


@pytest.mark.parametrize("kind", NEW)
def test_experts_load_and_copies_and_state_dicts_give_the_same(kind, tmp_path):
    checkpoint = make_with(WRITERS[kind], tmp_path, "qwen2_moe", num_hidden_layers=1)
    model = checkpoint.check()
    emptied = copy.deepcopy(model)
    for buffer in [buffer for name, buffer in emptied.named_buffers() if name.endswith(("qweight", "scales"))]:
        buffer.zero_()
    emptied.load_state_dict(model.state_dict())
    assert set(emptied.load_state_dict({}, strict=False).missing_keys) == model.state_dict().keys()
    for duplicate in (emptied, pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(duplicate), logits(model))


@pytest.mark.parametrize("kind", NEW)
def test_lora_trains_and_reloads(kind, tmp_path):
    peft, checkpoint = upstream("peft"), make_with(WRITERS[kind], tmp_path / "base", num_hidden_layers=1)
    model = peft.get_peft_model(checkpoint.load(), peft.LoraConfig(r=4, target_modules="all-linear"))
    tokens = TOKENS.to(DEVICE)
    first = model(tokens, labels=tokens).loss
    first.backward()
    torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-2).step()
    assert model(tokens, labels=tokens).loss < first
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(checkpoint.load(), tmp_path / "adapter")), logits(model))


def test_a_vision_model_whose_tower_is_ignored(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8, **sizes},
        text_config={"model_type": "llama", "vocab_size": 128, **sizes},
        image_token_index=127,
        image_seq_length=4,
    )
    tokens, image = TOKENS.index_fill(1, torch.arange(4), 127), torch.randn(2, 3, 16, 16)

    @torch.no_grad()
    def run(model):
        return model(tokens.to(model.device), image.to(model.device, model.dtype)).logits.float().cpu()

    dense = transformers.LlavaForConditionalGeneration(config)
    checkpoint = make_with(compressed_tensors(), tmp_path / "read", dense, ignore="vision_tower", run=run)
    model = type(dense).from_pretrained(checkpoint.folder, device_map=DEVICE)
    assert_logits(run(model), checkpoint.expected, "the model")
    model.save_pretrained(tmp_path / "saved")
    assert Checkpoint(tmp_path / "saved", None).tensors().keys() == checkpoint.tensors().keys()
    assert sum(hasattr(module, "packed_weight") for module in model.modules()) == 7
