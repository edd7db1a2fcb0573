"""A user who hits none of the faults does not notice the import."""

import importlib
import sys
import traceback

import pytest
import torch

from tests.patches.tiny_models import tiny_model
from tests.processes import ROOT, in_fresh_process, run_python

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
FAMILIES = {"llama": {}, "qwen2": {}, "mixtral": {"num_local_experts": 8}, "qwen2_moe": {"num_experts": 8, **EXPERTS}}


def test_the_import_is_silent_and_loads_nothing_slow():
    code = "import sys; old = set(sys.modules); import compat_patches; sys.stdout.write(' '.join({*sys.modules} - old))"
    slow = {"torch", "triton", "transformers", "wrapt", "packaging", "typing", "re", "inspect", "logging", "json"}
    slow |= {"importlib.metadata", "compat_patches.kernels", "compat_patches.layers"}
    for options in ([], ["-S"]):  # a .pth file may have loaded some of these already
        result = run_python(*options, "-c", code)
        loaded = set(result.stdout.split())
        assert "compat_patches.patches.autoawq" in loaded and not loaded & slow
        assert result.stderr == ""
    assert run_python("-c", "import compat_patches").stdout == ""


def import_and_patch_everything():
    """Fails if our code asks torch for a CUDA context on the way."""
    callers, start_cuda = [], torch.cuda._lazy_init

    def recording():
        files = [frame.filename for frame in traceback.extract_stack()[:-1]]
        callers.append([file for file in files if not file.startswith(torch.__path__[0])][-1])
        start_cuda()

    torch.cuda._lazy_init = recording
    import compat_patches

    for name in ("triton", "awq", "auto_gptq", "peft", "transformers.models.mixtral.modeling_mixtral"):
        if importlib.util.find_spec(name):
            importlib.import_module(name)
    torch.cuda._lazy_init = start_cuda
    assert not [file for file in callers if file.startswith((f"{ROOT}/compat_patches", f"{ROOT}/patches"))]
    assert {status.id: status.state for status in compat_patches.status()}["transformers.rotary-device"] == "applied"


def save_results(folder, device, patched):
    if patched:
        import_and_patch_everything()
    from transformers import AutoModelForCausalLM

    results = {}
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        tiny_model(family, **settings).save_pretrained(f"{folder}/{family}")
        tokens = torch.randint(3, 64, (2, 9)).to(device)
        for dtype in (torch.float32, torch.bfloat16):
            model = AutoModelForCausalLM.from_pretrained(f"{folder}/{family}", torch_dtype=dtype).to(device)
            with torch.no_grad():
                results[f"{family} {dtype} prompt"] = model(tokens).logits
                results[f"{family} {dtype} one token"] = model(tokens[:1, :1]).logits  # most experts are idle
            steps = model.generate(tokens[:1], max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
            results[f"{family} {dtype} generation"] = torch.stack(steps.logits)
    assert ("compat_patches" in sys.modules) == patched
    torch.save(results, f"{folder}/results.pt")


@pytest.mark.slow
def test_unquantized_models_give_bit_identical_logits_and_no_cuda_context_is_started(tmp_path, device):
    results = []
    for patched in (False, True):
        folder = tmp_path / str(patched)
        in_fresh_process(save_results, str(folder), device, patched, COMPAT_PATCHES_STRICT="1")
        results.append(torch.load(folder / "results.pt", weights_only=True))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all(logits.float().std() > 0 for logits in results[0].values())
