"""peft.quantized-lora, on our layer and on the two libraries' layers."""

import copy

import pytest
import torch

from compat_patches.patches.probes.tiny import TOKENS, logits
from tests.oracle import relative_error
from tests.patches.layers import awq_layer, gptq_layer
from tests.patches.libraries import upstream

from .checkpoints import DEVICE, make


@pytest.mark.parametrize(
    ("family", "targets"), [("llama", ["q_proj", "down_proj"]), ("llama", "all-linear"), ("mixtral", ["q_proj", "w2"])]
)
def test_train_save_and_reload(family, targets, method, tmp_path):
    peft, checkpoint, tokens = upstream("peft"), make(tmp_path / "base", method, family), TOKENS.to(DEVICE)
    model = peft.get_peft_model(checkpoint.load(), peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM"))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert any(("down_proj" if family == "llama" else "w2") in name for name in trained)
    first = model.train()(tokens, labels=tokens).loss
    first.backward()
    torch.optim.AdamW(trained.values(), lr=1e-2).step()
    assert model(tokens, labels=tokens).loss < first

    model.eval().save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(checkpoint.load(), tmp_path / "adapter")
    assert torch.equal(logits(reloaded), logits(model))
    assert relative_error(logits(model), checkpoint.expected) > 0.05


@pytest.mark.parametrize("build", [awq_layer, gptq_layer])
def test_gradients_through_the_libraries_layers(build):
    peft, (layer, weight) = upstream("peft"), build(128, 128, device=DEVICE)
    dense = torch.nn.Linear(128, 128, bias=False, device=DEVICE)
    dense.weight.data = weight.dense.T.float()
    config = peft.LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False)
    kinds = (layer, torch.float16), (dense, torch.float32)
    models = [torch.nn.Sequential(m, copy.deepcopy(m), torch.nn.PReLU().to(dtype)) for m, dtype in kinds]
    packed, oracle = (peft.get_peft_model(model.to(DEVICE), config) for model in models)
    oracle.load_state_dict({key: value for key, value in packed.state_dict().items() if "lora_" in key}, strict=False)
    x = torch.randn(1, 5, 128, device=DEVICE).half()
    packed(x).float().square().sum().backward()
    oracle(x.float()).square().sum().backward()
    gradients = [model.base_model.model[0].lora_A.default.weight.grad for model in (packed, oracle)]
    assert relative_error(*gradients) < 5e-3
