"""Errors as users meet them: the message, and the frames that lead to it, outermost first.

A frame is `file:function`, or `file:function:source`.
"""

GENERATE = "transformers/generation/utils.py:generate"
TRITON = "triton/runtime/jit.py:run"
LOAD = "transformers/modeling_utils.py:from_pretrained"
LLAMA = "transformers/models/llama/modeling_llama.py:forward"
AWQ_LOAD = "awq/models/base.py:from_quantized"
AWQ_QUANTIZE = "awq/models/base.py:quantize awq/quantize/quantizer.py:quantize"
AWQ_LINEAR = "awq/modules/linear/gemm.py:forward"
GPTQ = "auto_gptq/modeling/_base.py"
ROTARY = "transformers/models/llama/modeling_llama.py:forward:self.rotary_emb(hidden_states,position_ids)"

POINTER = "ValueError: Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)"
TWO_DEVICES = (
    "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cpu and cuda:0!"
)
NO_GRID = "RuntimeError: CUDA error: invalid configuration argument"
META = "NotImplementedError: Cannot copy out of meta tensor; no data!"
SIZES = "RuntimeError: The size of tensor a ({}) must match the size of tensor b ({}) at non-singleton dimension {}"

# fmt: off
CURED = {
    "triton.device-guard": [
        (POINTER, f"liger_kernel/ops/swiglu.py:forward {TRITON}"),
        ("ValueError: Pointer argument cannot be accessed from Triton (cpu tensor?)", TRITON),
    ],
    "autoawq.device-guard": [(POINTER, f"{GENERATE} {AWQ_LINEAR} awq/modules/triton/gemm.py:awq_gemm_triton {TRITON}")],
    "mixtral-offloading.device-guard": [
        (POINTER.replace("0", "2"), f"{GENERATE} src/triton_kernels.py:triton_matmul4_transpose {TRITON}"),
    ],
    "transformers.rotary-device": [
        (f"{TWO_DEVICES} (when checking argument for argument mat2 in method wrapper_CUDA_bmm)",
         f"{GPTQ}:quantize {ROTARY}"),
        ("RuntimeError: Expected all tensors to be on the same device, but got mat2 is on cuda:3, different from other "
         "tensors on cpu", f"{AWQ_QUANTIZE} {ROTARY}"),
    ],
    "transformers.skip-idle-experts": [
        (NO_GRID, f"{GENERATE} transformers/models/qwen2_moe/modeling_qwen2_moe.py:forward:expert_layer(state)"),
    ],
    "auto-gptq.empty-input": [(NO_GRID, "auto_gptq/nn_modules/qlinear/qlinear_exllama.py:forward")],
    "autoawq.moved-names": [
        ("ImportError: cannot import name 'PytorchGELUTanh' from 'transformers.activations'",
         "awq/quantize/scale.py:<module>"),
    ],
    "autoawq.cpu": [("ImportError: Please install intel_extension_for_pytorch with `pip install`", AWQ_LOAD)],
    "autoawq.fast-kernel": [
        ("NameError: name 'TRITON_AVAILABLE' is not defined", AWQ_LINEAR),
        ("UnboundLocalError: cannot access local variable 'user_has_been_warned' where it is not associated",
         AWQ_LINEAR),
        ("UnboundLocalError: local variable 'user_has_been_warned' referenced before assignment", AWQ_LINEAR),
        ("ValueError: either triton or autoawq-kernels is needed to be installed to use `.backward()`", AWQ_LINEAR),
        ("TypeError: '<' not supported between instances of 'NoneType' and 'int'",
         f"{AWQ_LINEAR} awq/modules/triton/gemm.py:awq_gemm_triton torch/cuda/__init__.py:__enter__"),
    ],
    "autoawq.calibration": [
        ("AttributeError: 'Catcher' object has no attribute 'attention_type'", AWQ_QUANTIZE),
        ("RuntimeError: Sizes of tensors must match except in dimension 2. Expected size 4", AWQ_QUANTIZE),
        (SIZES.format(4, 9, 0), f"{AWQ_QUANTIZE} {LLAMA}"),
    ],
    "autoawq.experts": [
        ("AttributeError: 'MixtralDecoderLayer' object has no attribute 'block_sparse_moe'", AWQ_QUANTIZE),
        ("TypeError: 'Qwen3MoeExperts' object is not iterable", AWQ_QUANTIZE),
        (META, f"{AWQ_LOAD} accelerate/big_modeling.py:dispatch_model"),
        ("ValueError: range() arg 3 must not be zero", AWQ_QUANTIZE),
        ("KeyError: 'block_sparse_moe.experts.2.w2'", AWQ_QUANTIZE),
        ("    assert org_w_shape[0] % oc_batch_size == 0\nAssertionError", AWQ_QUANTIZE),
    ],
    "autoawq.fusing": [("AttributeError: 'LlamaConfig' object has no attribute 'rope_theta'", AWQ_LOAD)],
    "auto-gptq.moved-names": [
        ("ImportError: cannot import name 'no_init_weights' from 'transformers.modeling_utils'", f"{GPTQ}:<module>"),
        ("ImportError: cannot import name 'create_commit' from 'transformers.utils.hub'", f"{GPTQ}:<module>"),
        ("ImportError: cannot import name 'PEFT_TYPE_TO_MODEL_MAPPING' from 'peft.peft_model'",
         "auto_gptq/utils/peft_utils.py:<module>"),
    ],
    "auto-gptq.hub-options": [
        ("TypeError: LlamaForCausalLM.__init__() got an unexpected keyword argument 'resume_download'",
         f"{GPTQ}:from_pretrained {LOAD}"),
    ],
    "auto-gptq.cpu": [
        ("OSError: Load pretrained model to do quantization requires CUDA available.", f"{GPTQ}:from_pretrained"),
        ("RuntimeError: Unexpected floating ScalarType in at::autocast::prioritize", f"{GPTQ}:generate {GENERATE}"),
    ],
    "auto-gptq.calibration": [
        ("AttributeError: 'LayerHijacker' object has no attribute 'attention_type'", f"{GPTQ}:quantize"),
        (SIZES.format(4, 64, 3), f"{GPTQ}:quantize {LLAMA}"),
        ("ZeroDivisionError: float division by zero", f"{GPTQ}:quantize auto_gptq/quantization/gptq.py:fasterquant"),
    ],
    "auto-gptq.new-models": [
        ("TypeError: qwen3 isn't supported yet.", "auto_gptq/modeling/_utils.py:check_and_get_model_type"),
        ("TypeError: qwen2_moe isn't supported yet.", "auto_gptq/modeling/_utils.py:check_and_get_model_type"),
    ],
    "transformers.load-quantized": [
        ("ImportError: Using `compressed_tensors` quantized models requires compressed-tensors>=0.15.0", LOAD),
        ("ImportError: Loading an AutoRound quantized model requires auto-round library", LOAD),
        ("ImportError: Loading an AWQ quantized model requires gptqmodel. Please install it", LOAD),
        ("RuntimeError: GPU is required to run AWQ quantized model. You can use IPEX version AWQ", LOAD),
        ("AssertionError: Please install IPEX package with `pip install intel_extension_for_pytorch`.", LOAD),
        ("NameError: name 'QuantizeConfig' is not defined", f"{LOAD} optimum/gptq/quantizer.py:__init__"),
        ("AttributeError: EXLLAMA_V1", f"{LOAD} optimum/gptq/quantizer.py:post_init_model enum.py:__getattr__"),
        ("AttributeError: type object 'BACKEND' has no attribute 'EXLLAMA_V1'", LOAD),
        ("RuntimeError: GPU is required to quantize or run quantize model.", LOAD),
        ("RuntimeError: cannot reshape tensor of 0 elements into shape [-1, 1, 0] because the unspecified",
         f"{GENERATE} auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py:forward"),
        ("OSError: Error no file named pytorch_model.bin, model.safetensors, tf_model.h5 found in directory", LOAD),
        (META, f"{LOAD} accelerate/big_modeling.py:dispatch_model"),
    ],
    "peft.quantized-lora": [
        (f"ValueError: Target module {layer} is not supported. Currently, only the following modules are supported",
         "peft/tuners/tuners_utils.py:inject_adapter peft/tuners/lora/model.py:_create_new_module")
        for layer in ("WQLinear_GEMM(in_features=256, out_features=256, bias=False, w_bit=4)", "QuantLinear()")
    ],
    "auto-gptq.fusing": [
        ("ValueError: not enough values to unpack (expected 3, got 2)", f"{GPTQ}:generate {LLAMA}"),
        ("AttributeError: 'LlamaAttention' object has no attribute 'hidden_size'",
         f"{GPTQ}:from_quantized auto_gptq/nn_modules/fused_llama_attn.py:inject_to_model"),
    ],
}

# Our messages, from faults that we do not fix.
LOOK_ALIKES = [
    (f"{TWO_DEVICES} (when checking argument for argument index in method wrapper_CUDA__index_select)",
     f"{GENERATE} {LLAMA}:self.embed_tokens(input_ids) torch/nn/functional.py:embedding"),
    (TWO_DEVICES, "torch/nn/modules/linear.py:forward"),
    (NO_GRID, f"{GENERATE} {LLAMA} torch/nn/functional.py:scaled_dot_product_attention"),
    (META, "torch/nn/modules/module.py:to"),
    (SIZES.format(3, 5, 3), LLAMA),
    (SIZES.format(3, 5, 1), f"{LOAD} optimum/gptq/quantizer.py:quantize_model"),
    ("ZeroDivisionError: float division by zero", "metrics/scores.py:quantize"),
    ("TypeError: qwen2_moe isn't supported yet.", "awq/models/auto.py:check_and_get_model_type"),
    ("TypeError: '<' not supported between instances of 'NoneType' and 'int'", "transformers/trainer.py:train"),
]

UNRELATED = [
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB",
    "torch.OutOfMemoryError",
    "RuntimeError: CUDA error: device-side assert triggered",
    "RuntimeError: mat1 and mat2 shapes cannot be multiplied (1x64 and 128x64)",
    "ModuleNotFoundError: No module named 'awq'",
    "ImportError: cannot import name 'soft_unicode' from 'markupsafe'",
    "AttributeError: 'NoneType' object has no attribute 'shape'",
    "TypeError: gemma4 isn't supported yet.",
    "KeyError: 'input_ids'",
    "AssertionError",
    "(.*[ $(exit) %s {0} \\",
]
# fmt: on
