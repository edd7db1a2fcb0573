"""The contracts, on a whole model and by torch's and transformers' public calls alone."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.func import functional_call

from compat_patches.patches.probes.tiny import TOKENS, logit_error, logits
from tests.loading.checkpoints import make_with
from tests.writers import hqq

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}  # so that the CPU repacks its layers


@pytest.fixture
def load(tmp_path, patches, without_the_interpreter):
    def load(name="model", **settings):
        checkpoint = make_with(hqq(), tmp_path / name, **WIDE, **settings)
        return checkpoint.load(device_map="cpu", torch_dtype=torch.float32), checkpoint.expected

    return load


def test_float32_is_not_rounded(load):
    model, expected = load()
    with torch.no_grad():
        assert logit_error(model(TOKENS[:1, :3]).logits, expected[:1, :3]) < 1e-4
    assert logit_error(logits(model), expected) < 1e-4


def test_a_call_leaves_the_buffers_as_they_were(load):
    model, _ = load()
    before = {name: tensor.clone() for name, tensor in model.named_buffers()}
    logits(model)
    after = dict(model.named_buffers())
    assert after.keys() == before.keys() and all(torch.equal(after[name], before[name]) for name in before)
    assert torch.allclose(functional_call(model, before, TOKENS).logits, logits(model), atol=1e-4)


def test_a_load_into_the_state_dict_reaches_the_model(load, tmp_path):
    (model, _), (other, expected) = load(), load("other", initializer_range=0.2)
    logits(model)
    dcp.save(other.state_dict(), checkpoint_id=tmp_path / "dcp")
    dcp.load(model.state_dict(), checkpoint_id=tmp_path / "dcp")
    assert logit_error(logits(model), expected) < 0.02
