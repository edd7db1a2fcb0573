"""A tiny packed model of any family that transformers has, and a picture for those that take one."""

import inspect
import re

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from compat_patches.formats import AwqLayout, PackedWeight
from compat_patches.layers.linear import QuantizedLinear
from compat_patches.patches.probes.tiny import GROUP_SIZE, quantize
from compat_patches.patches.transformers.moe.unfuse import unfuse_experts
from tests.loading.checkpoints import DEVICE

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION = getattr(modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", {})
IMAGE_TOKEN = 127
_MOST_PARAMETERS = 8 << 20
# A size -> the settings that get it, in each config that has them.
_SIZES = {
    128: "vocab_size vocab_size_per_layer_input intermediate_size ffn_dim n_inner ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size decoder_ffn_dim encoder_ffn_dim",
    64: "hidden_size d_model n_embd embed_dim moe_intermediate_size shared_expert_intermediate_size kv_lora_rank "
    "shared_intermediate_size word_embed_proj_dim out_hidden_size projection_dim expert_ffn_hidden_size lru_width "
    "global_head_dim embedding_size moe_shared_expert_intermediate_size text_hidden_size projector_hidden_size",
    32: "head_dim linear_key_head_dim linear_value_head_dim q_lora_rank v_head_dim hidden_size_per_layer_input",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size",
    12: "sliding_window",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "linear_num_value_heads mamba_n_heads mamba_num_heads",
    2: "num_hidden_layers num_layers n_layer decoder_layers encoder_layers depth num_attention_heads n_head num_heads "
    "decoder_attention_heads encoder_attention_heads num_key_value_heads linear_num_key_heads num_experts_per_tok "
    "top_k_experts moe_k moe_topk eos_token_id",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    512: "max_position_embeddings",
    IMAGE_TOKEN: "image_token_id image_token_index",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_SIZE_OF |= {
    "mamba_d_head": 32,
    "mamba_head_dim": 32,
    "mamba_d_ssm": 128,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
}
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
)  # also where the default is None
_PER_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers")
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_OWN_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision"}},
    "granitemoehybrid": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "moe"], "num_hidden_layers": 3},
}


def tiny_settings(usual):
    """What makes a config like this one tiny. It keeps a layer of each kind."""
    known = vars(usual)
    accepted = {*known, *inspect.signature(type(usual)).parameters}
    settings = {name: size for name, size in _SIZE_OF.items() if type(known.get(name)) is int}
    settings |= {name: _SIZE_OF[name] for name in _NEEDED if name in accepted}
    if "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
    for name in _PER_LAYER:
        if isinstance(kinds := known.get(name), list) and kinds:
            settings[name] = [kinds[0], next((kind for kind in kinds if kind != kinds[0]), kinds[0])]
    if "mrope_section" in str(known) or re.search("qwen.*(vl|3_5)|glm.*(v|ocr)", usual.model_type):
        rope = dict(known.get("rope_parameters") or {})
        pairs = int(16 * rope.get("partial_rotary_factor", 1))
        settings |= {"rope_parameters": {**rope, "mrope_section": [pairs // 2, pairs // 4, pairs // 4]}} if rope else {}
    if type(known.get("image_size")) is type(known.get("patch_size")) is int:
        settings |= {"image_size": 4 * usual.patch_size, "patch_size": usual.patch_size}
    if "deepstack_visual_indexes" in known:
        settings["deepstack_visual_indexes"] = [0]
    for name in getattr(usual, "sub_configs", {}):
        if isinstance(part := known.get(name), transformers.PretrainedConfig):
            settings[name] = {"model_type": part.model_type, **tiny_settings(part)}
    own = {
        name: value for name, value in _OWN_SETTINGS.get(usual.model_type, {}).items() if name not in usual.sub_configs
    }
    return {**settings, "initializer_range": 0.05, **own}


def dense_model(family, dtype=torch.float16, **changes):
    parts = {name: part for name, part in _OWN_SETTINGS.get(family, {}).items() if name.endswith("_config")}
    config = transformers.AutoConfig.for_model(
        family, **tiny_settings(transformers.AutoConfig.for_model(family, **parts)) | changes
    )
    name = VISION.get(family) or CAUSAL[family]
    kind = getattr(transformers, name if isinstance(name, str) else name[0])
    with torch.device("meta"):
        if kind(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it has sizes under names of its own")
    torch.manual_seed(0)
    return kind._from_config(config, torch_dtype=dtype).eval()


def packed_model(family, dtype=torch.float16, dense="", **changes):
    """Every linear layer of a block is packed, if its sizes allow and `dense` does not match its path."""
    model = dense_model(family, dtype, **changes)
    for name, tensor in model.state_dict().items():
        if (tensor.dim() == 1 and tensor.is_floating_point()) or name.endswith(
            "bias"
        ):  # ones and zeros would hide a slip
            tensor += torch.randn_like(tensor) * (0.02 if name.endswith("bias") else 0.2)
    for path, module in model.named_modules():
        if path.endswith("router.proj"):  # whose input Gemma 4 scales down
            module.weight.data *= 16
        if (
            getattr(module, "scaling", None) == 1
            and getattr(getattr(module, "k_norm", None), "weight", None) is not None
        ):
            module.k_norm.weight.data /= 8  # Gemma 4 has the scale of its scores in these weights
    unfuse_experts(model)
    for path, module in list(model.named_modules()):
        is_wanted = isinstance(module, (nn.Linear, Conv1D)) and re.search(r"\.\d+\.", path)
        if (
            is_wanted
            and not (dense and re.search(dense, path))
            and not any(n % GROUP_SIZE for n in module.weight.shape)
        ):
            parent, _, own = path.rpartition(".")
            setattr(model.get_submodule(parent), own, _packed(module))
    return model.to(DEVICE)


def _packed(linear):
    weight = linear.weight.detach().T if isinstance(linear, Conv1D) else linear.weight.detach()
    stored, _ = quantize(weight, "awq")
    tensors = {field: stored[name] for field, name in AwqLayout.tensor_names.items()}
    layout = AwqLayout(in_features=weight.shape[1], out_features=len(weight), bits=4, group_size=GROUP_SIZE)
    layer = QuantizedLinear(PackedWeight(layout, tensors, None if linear.bias is None else linear.bias.detach()))
    layer.dense_dtype = linear.weight.dtype
    return layer.eval()


def with_picture(model, prompt):
    """The prompt with a small picture in each row, and the further arguments that a processor gives."""
    vision, takes, rows = model.config.vision_config, inspect.signature(model.forward).parameters, len(prompt)
    patch = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
    if "image_grid_thw" in takes:
        size = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
        pixels, others = torch.randn(rows * 16, size), {"image_grid_thw": torch.tensor([[1, 4, 4]] * rows)}
    elif "image_position_ids" in takes:
        side = 2 * vision.pooling_kernel_size
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(rows, -1, -1)
        pixels, others = torch.rand(rows, side**2, 3 * patch**2), {"image_position_ids": places}
    else:
        side = vision.image_size if isinstance(vision.image_size, int) else vision.image_size[0]
        pixels = torch.randn(rows, *[1] * ("pixel_attention_mask" in takes), 3, side, side)
        others = {"image_sizes": torch.tensor([[side] * 2] * rows)} if "image_sizes" in takes else {}
    given = {name: each.to(DEVICE) for name, each in {"pixel_values": pixels.to(model.dtype), **others}.items()}
    with torch.no_grad():
        features = (model if hasattr(model, "get_image_features") else model.model).get_image_features(**given)
    features = getattr(features, "pooler_output", features)
    tokens = sum(each.shape[:-1].numel() for each in features) // rows
    prompt = torch.cat([prompt[:, :2], prompt.new_full((rows, tokens), IMAGE_TOKEN), prompt[:, 2:]], 1)
    given |= {name: (prompt == IMAGE_TOKEN).long() for name in ("mm_token_type_ids", "token_type_ids") if name in takes}
    return prompt, {**given, "suppress_tokens": [IMAGE_TOKEN]}
