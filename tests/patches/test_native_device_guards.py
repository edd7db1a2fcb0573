"""The compiled extensions are stood in for by functions that note which device is current when they are called."""

from types import SimpleNamespace

import pytest
import torch

from ..stand_in_gpus import on_stand_in_gpus
from .libraries import upstream

K, N = 128, 256
AWQ, GPTQ = "autoawq.native-device-guard", "auto-gptq.device-guard"


class Extension:
    def __init__(self):
        self.devices = set()

    def __getattr__(self, name):
        def call(x, *rest):
            self.devices.add(torch.cuda.current_device())
            return x.new_zeros(*x.shape[:-1], N)

        return call


def check_guard(patches, patch_id, layer, extension):
    x = torch.ones(1, 1, K, dtype=torch.float16, device="cuda:1")
    for disabled, device in (("", 1), (patch_id, 0)):
        patches(COMPAT_PATCHES_DISABLE=disabled)
        extension.devices.clear()
        assert layer(x).shape == (1, 1, N)
        assert (extension.devices, torch.cuda.current_device()) == ({device}, 0)


@pytest.mark.parametrize(
    ("back_end", "class_name", "extension_name"),
    [("gemv", "GEMV", "awq_ext"), ("gemv_fast", "GEMVFast", "awq_v2_ext"), ("marlin", "Marlin", "marlin_cuda")],
)
@on_stand_in_gpus
def test_awq_linear(back_end, class_name, extension_name, patches, monkeypatch):
    module, extension = upstream(f"awq.modules.linear.{back_end}"), Extension()
    monkeypatch.setattr(module, extension_name, extension)
    layer = getattr(module, f"WQLinear_{class_name}")(4, 128, K, N, True, "cuda:1")
    if back_end == "marlin":
        layer.post_init()
    check_guard(patches, AWQ, layer, extension)


@on_stand_in_gpus
def test_awq_fused_mlp(patches, monkeypatch):
    gemv, mlp, extension = upstream("awq.modules.linear.gemv"), upstream("awq.modules.fused.mlp"), Extension()
    for module in (gemv, mlp):
        monkeypatch.setattr(module, "awq_ext", extension, raising=False)
    gate, down, up = (gemv.WQLinear_GEMV(4, 128, inputs, N, False, "cuda:1") for inputs in (K, N, K))
    check_guard(patches, AWQ, mlp.QuantFusedMLP(gate, down, up), extension)


@on_stand_in_gpus
def test_gptq_marlin(patches, monkeypatch):
    module, extension = upstream("auto_gptq.nn_modules.qlinear.qlinear_marlin"), Extension()
    monkeypatch.setattr(module, "autogptq_marlin_cuda", extension, raising=False)
    check_guard(patches, GPTQ, module.QuantLinear(4, 128, K, N, True).to("cuda:1"), extension)


@pytest.mark.parametrize(("back_end", "constructor"), [("exllama", "make_q4"), ("exllamav2", "make_q_matrix")])
@on_stand_in_gpus
def test_gptq_exllama_set_up_leaves_the_current_device_alone(back_end, constructor, patches, monkeypatch):
    module = upstream(f"auto_gptq.nn_modules.qlinear.qlinear_{back_end}")
    monkeypatch.setattr(module, constructor, lambda qweight, *rest: torch.cuda.set_device(qweight.device))
    layer = module.QuantLinear(4, 128, K, N, False).to("cuda:1")
    layer._use_act_order = False
    scratch = [SimpleNamespace(get_scratch_slice=lambda size: None)] if back_end == "exllamav2" else []
    for disabled, device in (("auto-gptq.fast-kernel", 0), (f"auto-gptq.fast-kernel,{GPTQ}", 1)):
        patches(COMPAT_PATCHES_DISABLE=disabled)
        layer.post_init(*scratch)
        assert torch.cuda.current_device() == device
