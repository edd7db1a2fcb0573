"""Models whose files or code differ from the usual, though nothing is wrong with them."""

import importlib

import pytest
import torch
import transformers
from torch import nn

from compat_patches.layers.experts import Experts
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.patches.probes.tiny import TOKENS, assert_logits, tiny_model
from compat_patches.patches.transformers.loading.names import names_in_model
from tests.writers import auto_round, compressed_tensors, gptq

from .checkpoints import DEVICE, make_with

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 14, "mamba_chunk_size": 8, "num_local_experts": 0}
READING_WEIGHT = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64, **_MAMBA},
    "falcon_mamba": {"time_step_rank": 32, "state_size": 16},
}


def needs(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")


@pytest.mark.parametrize("family", READING_WEIGHT)
def test_code_that_reads_a_linears_weight(family, tmp_path):
    needs(family)
    make_with(gptq(), tmp_path, family, **READING_WEIGHT[family]).check()


def test_an_offloaded_layer_that_its_parent_reads(tmp_path):
    checkpoint = make_with(gptq(), tmp_path / "model", "falcon_mamba", **READING_WEIGHT["falcon_mamba"])
    places = dict.fromkeys(("backbone.embeddings", "backbone.layers.0", "backbone.norm_f", "lm_head"), DEVICE)
    checkpoint.check(device_map={**places, "backbone.layers.1": "disk"}, offload_folder=tmp_path / "disk")


def test_t5(tmp_path):
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    dense, exact = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval(), {}
    make_with(compressed_tensors(), tmp_path, dense, exact, run=lambda model: None)
    dense.float().load_state_dict({f"{name}.weight": weight for name, weight in exact.items()}, strict=False)
    packed, tokens = type(dense).from_pretrained(tmp_path, device_map=DEVICE), TOKENS.to(DEVICE)
    got = packed(tokens, decoder_input_ids=tokens).logits.float().cpu()
    assert_logits(got.detach(), dense(TOKENS, decoder_input_ids=TOKENS).logits.detach(), "T5")


class OwnLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ClampingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(-1, 1))


class BlockLinear(nn.Linear):
    def forward(self, x):
        return torch.cat([x @ block.T for block in self.weight.view(2, 32, self.in_features).flip(0)], -1)


@pytest.mark.parametrize("kind", [OwnLinear, DoublingLinear, ClampingLinear, BlockLinear])
@pytest.mark.parametrize("writer", [auto_round, compressed_tensors])
def test_a_class_of_linear_layer_is_replaced_only_if_it_is_plain(kind, writer, tmp_path):
    class Model(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].mlp.down_proj.__class__ = kind

    checkpoint = make_with(writer(), tmp_path, Model(tiny_model(num_hidden_layers=1).config))
    model = checkpoint.check(Model.from_pretrained(tmp_path, device_map=DEVICE))
    assert isinstance(model.model.layers[0].mlp.down_proj, QuantizedLinear) == (kind is OwnLinear)


@pytest.mark.skipif(transformers.__version__ < "5", reason="on 4, such layers are one module")
def test_tied_layers_need_packed_tensors_of_their_own(tmp_path):
    source, target = (f"model.layers.{number}.mlp.up_proj" for number in (0, 1))

    class Model(transformers.LlamaForCausalLM):
        _tied_weights_keys = {f"{target}.weight": f"{source}.weight"}  # noqa: RUF012

    checkpoint = make_with(gptq(), tmp_path, Model(tiny_model(tie_word_embeddings=True).config))
    with pytest.raises(ValueError, match=f"{target} shares the weight of {source}, which is packed"):
        Model.from_pretrained(tmp_path, device_map=DEVICE)

    with checkpoint.editing_tensors() as tensors:
        tensors |= {key.replace(source, target): tensor.clone() for key, tensor in tensors.items() if source in key}
    checkpoint.check(Model.from_pretrained(tmp_path, device_map=DEVICE))


@pytest.mark.skipif(transformers.__version__ < "5", reason="on 4, Mixtral's experts are separate")
def test_a_block_that_initialises_its_stacked_experts_as_qwen3_omnis_does(tmp_path, monkeypatch):
    def initialise(self, module, usual=transformers.MixtralPreTrainedModel._init_weights):
        usual(self, module)
        if hasattr(module, "experts"):
            nn.init.normal_(module.experts.gate_up_proj)

    checkpoint = make_with(compressed_tensors(), tmp_path, "mixtral", num_hidden_layers=1)
    monkeypatch.setattr(transformers.MixtralPreTrainedModel, "_init_weights", initialise)
    checkpoint.check()


@pytest.mark.skipif(transformers.__version__ < "5", reason="4 initialises no module whose tensors were all loaded")
def test_a_bias_that_its_parent_initialises_keeps_its_values(tmp_path):
    class Model(transformers.Qwen2ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].self_attn.register_buffer("computed", torch.ones(1), persistent=False)
            self.model._init_weights = self.initialise

        def initialise(self, module):
            transformers.Qwen2PreTrainedModel._init_weights(self, module)
            if hasattr(module, "computed"):
                importlib.import_module("transformers.initialization").ones_(module.v_proj.bias)

    checkpoint = make_with(auto_round(), tmp_path, "qwen2", num_hidden_layers=1)
    checkpoint.check(Model.from_pretrained(tmp_path, device_map=DEVICE))


def test_a_router_that_gives_a_weight_for_every_expert():
    experts, x = Experts(nn.Linear(8, 8) for _ in range(4)), torch.randn(1, 8)
    got = experts(x, torch.tensor([[3, 1]]), torch.tensor([[0, 0.25, 0, 0.75]]))
    torch.testing.assert_close(got, 0.75 * experts[3](x) + 0.25 * experts[1](x))


def test_a_renaming_that_depends_on_the_order_of_the_keys():
    needs("kimi_k25")
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model("kimi_k25"))
    keys = [f"vision_tower.encoder.blocks.0.mlp.{name}.weight" for name in ("fc1", "fc0")]
    names = names_in_model(model, keys, {})
    assert [names[key].split(".")[-2] for key in keys] == ["fc2", "fc1"]


def test_a_spare_layer_for_multi_token_prediction(tmp_path):
    checkpoint = make_with(gptq(), tmp_path, num_hidden_layers=1)
    with checkpoint.editing_tensors() as tensors, checkpoint.editing_config() as config:
        tensors |= {key.replace("layers.0", "layers.1"): tensor.clone() for key, tensor in tensors.items()}
        config["num_nextn_predict_layers"] = 1
    checkpoint.check()


def test_settings_in_the_config_of_a_part(tmp_path):
    checkpoint = make_with(gptq(), tmp_path, num_hidden_layers=1)
    with checkpoint.editing_config() as config:
        config["llm_config"] = {"quantization_config": config.pop("quantization_config")}
    checkpoint.check()


def test_granites_experts_which_every_release_fuses(tmp_path):
    checkpoint = make_with(gptq(), tmp_path, "granitemoe", num_hidden_layers=1)
    stacks = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}
    with checkpoint.editing_tensors() as tensors:
        for key in [key for key, tensor in tensors.items() if tensor.dim() == 3]:
            block, stack, _ = key.rsplit(".", 2)
            for number, expert in enumerate(tensors.pop(key)):
                for name, weight in zip(stacks[stack], expert.chunk(len(stacks[stack]))):
                    packed, _ = gptq(8, sym=True).pack(
                        name, weight
                    )  # so fine that the dense experts' logits still hold
                    tensors |= {f"{block}.experts.{number}.{name}.{k}": t.contiguous() for k, t in packed.items()}
    with checkpoint.editing_config() as config:
        config["quantization_config"]["dynamic"] = {"+:.*experts": {"bits": 8}}
    model = checkpoint.check()
    assert sum(hasattr(module, "packed_weight") for module in model.modules()) == 4 + 3 * 4
