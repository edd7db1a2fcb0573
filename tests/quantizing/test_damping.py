"""A Hessian that cannot be factorised, in auto-gptq's own script."""

import pytest

from compat_patches.patches.probes.tiny import ROUNDING_NOISE, assert_logits, logits, tiny_model

from .libraries import Gptq


@pytest.fixture
def quantize(quick, tmp_path):
    library = Gptq()

    def run(model, damp_percent):
        model.save_pretrained(tmp_path)
        opened = library.open(tmp_path)
        opened.quantize_config.damp_percent = damp_percent
        return library.quantize(opened).model

    return run


def test_more_damping_is_tried_and_announced(quantize):
    model = tiny_model(num_hidden_layers=1)
    with pytest.warns(RuntimeWarning, match=r"layers\.0\.mlp\.down_proj failed at damp_percent=1e-09.* again at 0\.01"):
        assert_logits(logits(quantize(model, 1e-9)), logits(model), "the model", ROUNDING_NOISE)


def test_activations_that_overflow_name_their_layer(quantize):
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight.data.fill_(3000)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.down_proj: its calibration inputs hold NaN or inf"):
        quantize(model, 0.1)
