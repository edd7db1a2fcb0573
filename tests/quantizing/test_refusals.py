"""Bad input is refused before the long work, and a damaged result before it is saved."""

from pathlib import Path

import pytest
import torch

from compat_patches.patches.probes.tiny import TOKENS, logits, save_tiny_model


@pytest.fixture
def source(library):
    return save_tiny_model(num_hidden_layers=1)


def test_an_unsupported_architecture(library):
    with pytest.raises(TypeError, match="olmo isn't supported"):
        library.open(save_tiny_model("olmo"))


def test_empty_calibration_data(library, source):
    with pytest.raises(ValueError, match="calibration data is empty"):
        library.quantize(library.open(source), TOKENS[:0])


def test_a_group_size_that_divides_no_layer_costs_nothing(library, source):
    model = library.open(source, group_size=48)
    before = logits(model.model)
    with pytest.raises(ValueError, match=r"group size 48 does not divide the 64 inputs of self_attn\.q_proj.* 64 does"):
        library.quantize(model)
    assert torch.equal(logits(model.model.cpu()), before)


def test_nan_in_the_source(library, source):
    model = library.open(source)
    model.model.model.layers[0].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"up_proj\.weight holds NaN"):
        library.quantize(model)


def test_a_damaged_result_is_not_saved(library, source, tmp_path):
    model = library.quantize(library.open(source))
    mlp, files = model.model.model.layers[0].mlp, {file: file.read_bytes() for file in Path(source).iterdir()}
    with pytest.raises(ValueError, match="would overwrite the unquantized model"):
        model.save_quantized(source)
    assert {file: file.read_bytes() for file in Path(source).iterdir()} == files

    mlp.up_proj.scales = mlp.up_proj.scales * torch.nan
    with pytest.raises(ValueError, match=r"up_proj\.scales holds NaN"):
        model.save_quantized(str(tmp_path / "saved"))
    mlp.up_proj = torch.nn.Linear(64, 128)
    with pytest.raises(ValueError, match=r"calls mlp\.up_proj in layer 0 quantized, and it is not"):
        model.save_quantized(str(tmp_path / "saved"))
    assert not (tmp_path / "saved").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fault is on the CPU")
@pytest.mark.parametrize("others", ["", "autoawq.experts,autoawq.moved-names"])
def test_autoawq_does_not_quantize_on_the_cpu_without_its_fix(others, library, source, patches):
    if library.name != "awq":
        pytest.skip("the fault is AutoAWQ's")
    patches(COMPAT_PATCHES_DISABLE=f"autoawq.cpu,{others}")
    with pytest.raises(RuntimeError, match=r"corrupts the weights unless the patch autoawq\.cpu is on"):
        library.quantize(library.open(source))
