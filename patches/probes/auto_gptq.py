from __future__ import annotations

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from compat_patches.kernels.device import gpu_info
from compat_patches.probing.run import note_stand_in
from compat_patches.record import CannotCheck

from .conditions import Extension, assert_close, gpus, upstream, without
from .tiny import GROUP_SIZE, logit_error, logits, quantize, write_checkpoint

SIZE = 128


def device_guard() -> None:
    without("auto-gptq.fast-kernel")
    exllama, (layer, _) = _back_end("exllama"), _layer("exllama")
    with gpus(2) as real:
        if not (real and _has_extension(exllama)):
            note_stand_in("exllama_kernels")
            exllama.make_q4 = lambda qweight, *rest: torch.cuda.set_device(qweight.device)  # as its constructor does
        layer._use_act_order = False
        layer.to("cuda:1").post_init()
        assert torch.cuda.current_device() == 0, "setting up a layer on cuda:1 left that GPU current"


def empty_input() -> None:
    without("auto-gptq.fast-kernel")
    exllama, (layer, _) = _back_end("exllama"), _layer("exllama")
    with gpus(1) as real:
        model, rows = torch.nn.Sequential(layer).to("cuda:0"), []
        if real and _has_extension(exllama):
            upstream("auto_gptq.modeling._utils").autogptq_post_init(model, use_act_order=False)
        else:
            exllama.q4_matmul = Extension("exllama_kernels", SIZE)
            rows = exllama.q4_matmul.rows
            vars(layer).update(q4=1, width=SIZE)  # as its set-up would
        out = model(torch.empty(0, SIZE, dtype=torch.float16, device="cuda:0"))
        torch.ones(1, device="cuda:0").add_(1).item()  # the extension checks no launch, so the next gets its error
        assert not rows, "exllama is asked to launch a grid with no rows"
        assert out.shape == (0, SIZE), f"the output's shape is {tuple(out.shape)}"


def v2_checkpoints() -> None:
    auto_gptq = upstream("auto_gptq")
    with tempfile.TemporaryDirectory() as folder:
        expected = write_checkpoint(Path(folder), "gptq")
        weights = Path(folder, "model.safetensors")
        # The first format stores each zero point less one.
        tensors = {k: t + 0x11111111 if k.endswith("qzeros") else t.clone() for k, t in load_file(weights).items()}
        save_file(tensors, weights, {"format": "pt"})
        settings = {"bits": 4, "group_size": GROUP_SIZE, "desc_act": False, "checkpoint_format": "gptq_v2"}
        Path(folder, "quantize_config.json").write_text(json.dumps(settings))
        plain = {"inject_fused_attention": False, "disable_exllama": True, "disable_exllamav2": True}
        model = auto_gptq.AutoGPTQForCausalLM.from_quantized(folder, {"": "cpu"}, model_basename="model", **plain)
        error = logit_error(logits(model.model.float()), expected)
    assert error < 0.02, f"the logits are off by {error:.0%}"


def fast_kernel() -> None:
    """Without its extensions, upstream expands the weight for each token on a GPU, and exllama layers do not run."""
    if _has_extension(_back_end("exllama")) and not torch.cuda.is_available():
        raise CannotCheck("needs a GPU, since the compiled extensions load")
    if not torch.cuda.is_available():
        (layer, dense), x = _layer("exllama"), torch.randn(1, SIZE).half()
        vars(layer).update(q4=None, width=SIZE)
        assert_close(layer(x), x.float() @ dense.T, "the product")
        return

    card, size = gpu_info(torch.device("cuda:0")), 4096
    if isinstance(card, str) or getattr(_back_end("cuda_old"), "autogptq_cuda_256", None):
        raise CannotCheck(card if isinstance(card, str) else "a compiled extension serves these layers here")
    (layer, dense), x = _layer("cuda_old", size), torch.randn(1, size).half()
    layer, token = layer.cuda(), x.cuda()
    assert_close(layer(token), x.float() @ dense.T, "the product")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer(token)
    scratch = torch.cuda.max_memory_allocated() - before
    assert scratch < size * size, f"one token takes {scratch >> 20} MiB of scratch for a weight of 8 MiB"


def _back_end(name: str) -> Any:
    return upstream(f"auto_gptq.nn_modules.qlinear.qlinear_{name}")


def _has_extension(exllama: Any) -> bool:
    return inspect.isbuiltin(exllama.q4_matmul)


def _layer(back_end: str, size: int = SIZE) -> tuple[Any, torch.Tensor]:
    """With the weight that it stands for."""
    torch.manual_seed(0)
    tensors, dense = quantize(0.1 * torch.randn(size, size), "gptq")
    layer = _back_end(back_end).QuantLinear(4, GROUP_SIZE, size, size, False)
    layer.load_state_dict(tensors)
    return layer.eval(), dense
