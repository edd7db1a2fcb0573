"""Models whose files or code differ from the usual, though nothing is wrong with them."""

import pytest
import transformers

from compat_patches.patches.probes.tiny import TOKENS, assert_logits
from tests.writers import compressed_tensors, gptq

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


def test_t5(tmp_path):
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    dense, exact = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval(), {}
    make_with(compressed_tensors(), tmp_path, dense, exact, run=lambda model: None)
    dense.float().load_state_dict({f"{name}.weight": weight for name, weight in exact.items()}, strict=False)
    packed, tokens = type(dense).from_pretrained(tmp_path, device_map=DEVICE), TOKENS.to(DEVICE)
    got = packed(tokens, decoder_input_ids=tokens).logits.float().cpu()
    assert_logits(got.detach(), dense(TOKENS, decoder_input_ids=TOKENS).logits.detach(), "T5")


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
