"""Tiny checkpoints that the real tools wrote. tests/data/README.md says where each comes from."""

import numpy
import pytest
import torch
import transformers

from compat_patches.patches.probes.tiny import assert_logits
from tests.processes import ROOT

from .checkpoints import DEVICE, Checkpoint, bytes_of

FOLDERS = sorted((ROOT / "tests/data/checkpoints").iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_it_gives_the_expected_logits_and_saves_what_it_read(folder, tmp_path):
    family = transformers.PretrainedConfig.get_config_dict(folder)[0]["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    expected = {name: torch.from_numpy(array) for name, array in numpy.load(folder / "expected.npz").items()}
    checkpoint = Checkpoint(folder, expected["logits"].float())
    model = checkpoint.load(torch_dtype=torch.float16)
    with torch.no_grad():
        assert_logits(model(expected["ids"].to(DEVICE)).logits.float().cpu(), checkpoint.expected, folder.name)

    model.save_pretrained(tmp_path)
    written = Checkpoint(tmp_path, None).tensors()
    for key, tensor in checkpoint.tensors().items():
        is_cast = tensor.is_floating_point() and tensor.element_size() > 1 and "scale" not in key
        assert is_cast or torch.equal(bytes_of(written[key]), bytes_of(tensor)), key
