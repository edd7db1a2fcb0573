"""The jobs of test_distributed.py. Each of two gloo processes runs them all, and writes down how each ended."""

import datetime
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel

import compat_patches
from compat_patches.patches.probes.tiny import TOKENS
from compat_patches.patches.transformers.training.gloo import sending_bytes

from .twins import Twins, adapted, assert_same, load, logits, trained

MODELS = {
    "awq": ("awq", "llama", {"packs_head": True}),
    "act-order": ("act-order", "qwen2", {}),
    "compressed-tensors": ("compressed-tensors", "llama", {}),
    "moe": ("gptq", "mixtral", {}),
    "cut-group": ("gptq", "llama", {"group_size": 128, "intermediate_size": 384, "attention_bias": True}),
    "odd-size": ("awq", "llama", {"intermediate_size": 96}),
    "fp8": ("fp8", "llama", {}),
    "nvfp4": ("nvfp4", "llama", {}),
    "gpt-oss": ("mxfp4", "gpt_oss", {}),
}
USUAL, FLOATS = list(MODELS)[:4], ["fp8", "nvfp4"]


def with_lora(model):
    import peft

    names = ["q_proj", "o_proj", *(["w1", "w3", "w2"] if model.config.model_type == "mixtral" else ["down_proj"])]
    return adapted(model, peft.LoraConfig(r=4, target_modules=names)).train()


def batch(rank):
    """Two tokens leave some experts idle, and not the same ones in both processes."""
    tokens = TOKENS[rank, None, :3]
    return {"input_ids": tokens[:, :2], "labels": tokens[:, :2]}


def losses(model, loss_of=lambda model: model(**batch(dist.get_rank())).loss):
    optimizer, seen = torch.optim.SGD(trained(model).values(), 0.1), []
    for _ in range(3):
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.detach())
    return torch.stack(seen)


def assert_trains_as_one_process(model, pair):
    """Which takes both batches. test_adapters.py compares that with the dense model."""
    seen = losses(model)
    dist.all_reduce(seen)
    assert_same(seen / 2, losses(with_lora(pair.packed()), lambda m: (m(**batch(0)).loss + m(**batch(1)).loss) / 2))


def holds_codes(tensor):
    return tensor.dtype == torch.int32 or tensor.element_size() == 1


def held_bytes(model):
    tensors = [t for name, t in (*model.named_parameters(), *model.named_buffers()) if "proj" in name or ".w" in name]
    return sum(getattr(t, "_local_tensor", t).untyped_storage().nbytes() for t in tensors if holds_codes(t))


def assert_holds_a_share(model, pair):
    whole = sum(tensor.nbytes for tensor in pair.packed().buffers() if holds_codes(tensor))
    assert 0 < held_bytes(model) < 0.7 * whole


def assert_saves_the_checkpoint(model, pair, name, **options):
    model.save_pretrained(pair.folder / name, **options)
    dist.barrier()
    saved, original = (load_file(pair.folder / part / "model.safetensors") for part in (name, "packed"))
    assert saved.keys() == original.keys()
    for key, tensor in original.items():
        assert saved[key].dtype == tensor.dtype or "norm" in key, key
        assert torch.equal(saved[key].double(), tensor.double()), key


def sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def ddp(pair):
    model = DistributedDataParallel(with_lora(pair.packed()))
    assert_trains_as_one_process(model, pair)
    assert {buffer.dtype for buffer in model.modules_buffers} <= {torch.float32}  # the rotary embedding's
    assert_saves_the_checkpoint(DistributedDataParallel(pair.packed(torch_dtype="auto")).module, pair, "ddp")


def broadcast(pair):
    """The second process has spoilt its weights, in whichever form it holds them."""
    for send in (lambda model: [dist.broadcast(tensor, 0) for tensor in model.buffers()], DistributedDataParallel):
        logits(model := pair.packed())
        for name, tensor in model.named_buffers():
            if dist.get_rank() and name.endswith(("qweight", "g_idx", "weight_packed", "weight_scale")):
                tensor.copy_(tensor.flip(0))
        logits(model)
        send(model)
        assert_same(logits(model), logits(pair.dense()))


def fsdp(pair):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = with_lora(pair.packed())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_as_one_process(sharded(model), pair)
    assert_holds_a_share(model, pair)
    with pytest.raises(ValueError, match="divided among several processes"):
        model.merge_and_unload()
    model = sharded(pair.packed(torch_dtype="auto"))
    assert_saves_the_checkpoint(model, pair, "fsdp")
    (taken := pair.folder / "taken").mkdir(exist_ok=True)
    (taken / "model.safetensors").touch()
    with pytest.raises(OSError, match="no part of a model"):  # in every process, though only the first one writes
        model.save_pretrained(taken)
    with sending_bytes(model):
        tensors = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_saves_the_checkpoint(model, pair, "fsdp-given", state_dict=tensors)


def fsdp_in_mixed_precision(pair):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = sharded(with_lora(pair.packed()), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    layer, seen = model.get_base_model().model.layers[0].mlp.up_proj, []
    layer.register_forward_hook(lambda layer, *_: seen.append(layer.weight.clone()))
    assert_same(logits(model), logits(with_lora(pair.dense())), 0.05)
    assert torch.equal(seen[0], pair.dense().model.layers[0].mlp.up_proj.weight)


def fsdp_while_loading(pair):
    options = {"distributed_config": transformers.distributed.DistributedConfig(fsdp_size=2)}
    model = pair.packed(**options)
    assert_holds_a_share(model, pair)
    assert_same(logits(model), logits(pair.dense()))
    assert_saves_the_checkpoint(pair.packed(torch_dtype="auto", **options), pair, "loaded-fsdp")


def trainer_with_fsdp(pair):
    """accelerate turns FSDP on only for accelerators, so that one decision is made for it."""
    import peft
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    start = AcceleratorState.__init__

    def start_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    def train(name, **options):
        AcceleratorState._reset_state(reset_partial_state=True)
        options |= {"max_steps": 2, "per_device_train_batch_size": 1, "learning_rate": 0.1, "optim": "sgd"}
        options |= {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "save_strategy": "no"}
        data = [{key: tokens[0] for key, tokens in batch(rank).items()} for rank in range(2)]
        arguments = transformers.TrainingArguments(pair.folder / name, disable_tqdm=True, **options)
        trainer = transformers.Trainer(with_lora(pair.packed()), arguments, train_dataset=data)
        trainer.train()
        trainer.save_model()
        dist.barrier()
        return trainer.model

    with mock.patch.dict(os.environ):
        train("trainer-ddp")
    settings = {
        "version": 2,
        "fsdp_version": 2,
        "cpu_ram_efficient_loading": True,
        "state_dict_type": "FULL_STATE_DICT",
    }
    as_launched = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    as_launched["FSDP_STATE_DICT_TYPE"] = "FULL_STATE_DICT"  # transformers 4 reads only the variables
    with mock.patch.dict(os.environ, as_launched), mock.patch.object(AcceleratorState, "__init__", start_with_fsdp):
        model = train("trainer-fsdp", fsdp="full_shard auto_wrap", fsdp_config=settings)
    assert_holds_a_share(model, pair)
    got, expected = (
        logits(peft.PeftModel.from_pretrained(pair.dense(), pair.folder / f"trainer-{way}")) for way in ("fsdp", "ddp")
    )
    assert_same(got, expected)
    assert not torch.allclose(got, logits(with_lora(pair.packed())), atol=1e-3)


def tensor_parallel(pair):
    model, dense = pair.packed(tp_plan="auto"), pair.dense()
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.weight.shape, attention.o_proj.weight.shape) == ((32, 64), (64, 32))
    if model.config.model_type != "mixtral":  # whose plan may leave the experts whole
        assert_holds_a_share(model, pair)
    model.load_state_dict(model.state_dict())
    assert_same(logits(model), logits(dense))
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **options), dense.generate(TOKENS, **options))
    assert_saves_the_checkpoint(pair.packed(torch_dtype="auto", tp_plan="auto"), pair, "tp")


def tensor_parallel_lora(pair):
    import peft

    with_lora(pair.dense()).save_pretrained(pair.folder / f"lora-{dist.get_rank()}")
    ours, dense = (
        peft.PeftModel.from_pretrained(model, pair.folder / f"lora-{dist.get_rank()}", is_trainable=True)
        for model in (pair.packed(tp_plan="auto"), pair.dense())
    )
    assert_same(*(losses(model, lambda model: model(TOKENS, labels=TOKENS).loss) for model in (ours, dense)))
    with pytest.raises(ValueError, match="use_dora cannot be used with tensor parallelism"):
        peft.get_peft_model(pair.packed(tp_plan="auto"), peft.LoraConfig(target_modules=["q_proj"], use_dora=True))


def tensor_parallel_refusals(pair):
    with pytest.raises(ValueError, match=r"down_proj, its 96 inputs cannot be divided among 2 .*group_size=32"):
        pair.packed(tp_plan="auto")
    with pytest.raises(ValueError, match="the style 'packed_colwise'"):
        pair.packed(tp_plan={"model.layers.*.mlp.down_proj": "packed_colwise"})
    with pytest.raises(ValueError, match="distributed_config sets pp_size"):
        load(pair.folder / "packed", distributed_config={"pp_size": 2})


def with_the_patch_off(pair):
    with mock.patch.dict(os.environ, COMPAT_PATCHES_DISABLE="transformers.distributed-quantized"):
        compat_patches.apply()
        with pytest.raises(AssertionError):
            ddp(pair)
    compat_patches.apply()


# A job -> its models, and the first releases of torch and transformers that offer it.
JOBS = {
    ddp: ([*USUAL, "fp8"], "2", "4"),
    broadcast: (USUAL[1:3], "2", "4"),
    fsdp: ([*USUAL, "nvfp4", "gpt-oss"], "2.8", "4"),
    fsdp_in_mixed_precision: (["awq"], "2.8", "4"),
    fsdp_while_loading: ([*USUAL[2:], "nvfp4"], "2.8", "5.17"),
    tensor_parallel: ([*USUAL, *FLOATS, "cut-group"], "2.8", "5.17"),
    tensor_parallel_lora: (["act-order"], "2.8", "5.17"),
    tensor_parallel_refusals: (["odd-size"], "2.8", "5.17"),
    trainer_with_fsdp: (USUAL[2:], "2.8", "4.57"),
    with_the_patch_off: (["awq"], "2", "4"),
}


def main(folder, *names):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    outcomes = {}
    for name in names:
        job, model = name.split(":")
        try:
            globals()[job](Twins(Path(folder, model)))
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
