"""A packed table of embeddings gives the rows that are looked up, and expands no others."""

import pickle

import pytest
import torch

from compat_patches.cli import main
from compat_patches.layers import linear
from tests.writers import compressed_nvfp4, compressed_tensors, fp8, gptq

from .checkpoints import DEVICE, ON_DISK, make_with

TABLE = "model.embed_tokens"
WRITERS = {
    "int4": compressed_tensors(),
    "zero points and act-order": compressed_tensors(2, symmetric=False, act_order=True),
    "GPTQ": gptq(8),
    "blocks": fp8((48, 32)),
    "one scale": fp8(None, "weight_scale", modules_to_convert=["embed_tokens"]),
    "NVFP4": compressed_nvfp4(),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_rows_are_exact(name, tmp_path, monkeypatch):
    exact, ids = {}, torch.tensor([[127, 0, 50], [50, 9, 96]], device=DEVICE)
    checkpoint = make_with(WRITERS[name], tmp_path / "model", exact=exact, also=TABLE, num_hidden_layers=1)
    checkpoint.check_saving(checkpoint.check(), tmp_path / "saved")
    table = pickle.loads(pickle.dumps(checkpoint.load(torch_dtype=torch.float32).get_input_embeddings()))
    monkeypatch.setattr(linear, "_expand", lambda layer: pytest.fail("the whole table was expanded"))
    torch.testing.assert_close(table(ids).cpu().double(), exact[TABLE][ids.cpu()], rtol=2e-7, atol=0)
    assert table(ids[:0]).shape == (0, 3, 64)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_head_that_is_tied_to_it_and_a_familys_own_class(family, tmp_path):
    checkpoint = make_with(compressed_tensors(), tmp_path / "model", family, also=TABLE, tie_word_embeddings=True)
    assert "lm_head.weight" not in checkpoint.tensors() and main(["check", str(checkpoint.folder)]) == 0
    checkpoint.check(device_map={**ON_DISK, "lm_head": "disk"})
    checkpoint.check().save_pretrained(tmp_path / "saved")
    checkpoint._replace(folder=tmp_path / "saved").check()
    checkpoint.check(checkpoint.load().dequantize())
