"""Compiles every shipped tile for real cards. That needs no GPU, but a process without the interpreter."""

import re

import pytest
import torch

from compat_patches.formats import AwqLayout, FloatZerosLayout, GptqLayout, HqqLayout
from compat_patches.kernels.device import GpuInfo, triton_release
from compat_patches.kernels.triton.matmul import constexprs
from compat_patches.kernels.triton.matmul.tiles import tiling_of
from tests.processes import in_fresh_process

KILOBYTES = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
# A GPU, and those for which Triton writes the same code. `compile_relative` does not take that on trust.
RELATIVES = {70: (), 75: (), 80: (86, 87, 89), 90: (), 100: (103, 110), 120: (121,)}
# Of each family of tiles, the layout that needs the most shared memory, and the common ones.
LAYOUTS = {
    "awq": (AwqLayout(4, 4096, 4096, 128), False, "fp16"),
    "gptq-bf16": (GptqLayout(4, 4096, 4096, 128, 1), False, "bf16"),
    "gptq-8-bits-group-16": (GptqLayout(8, 4096, 4096, 16, 1), False, "fp16"),
    "gptq-8-bits-act-order": (GptqLayout(8, 4096, 4096, 128, 1), True, "fp16"),
    "float-zeros": (FloatZerosLayout(4, 4096, 4096, 64), False, "fp16"),
    "hqq-3-bits": (HqqLayout(3, 4096, 4096, 64), False, "fp16"),
    "hqq-4-bits": (HqqLayout(4, 4096, 4096, 64), False, "fp16"),
    "hqq-tiny-groups": (HqqLayout(3, 4096, 4096, 4), False, "fp16"),
}


def compile_for(sm, kernel, layout, dtype, variant):
    import triton
    from triton.backends.compiler import GPUTarget

    hqq, has_float_zeros = isinstance(layout, HqqLayout), isinstance(layout, (HqqLayout, FloatZerosLayout))
    pointers = dict.fromkeys(("x", "out", "scales", "bias", "results", "topk_weights", "gate_up"), dtype)
    pointers |= dict.fromkeys(("q", "k", "v", "table", "cos", "sin", "q_weight", "k_weight", "sinks"), dtype)
    pointers |= dict.fromkeys(("delta", "weight", "total", "values"), dtype)
    pointers |= dict.fromkeys(("h", "a0", "a1", "a2", "b0", "b1", "b2"), "fp32")
    pointers |= {"scratch": "fp32", "g_idx": "i32", "topk_ids": "i64", "routing": "i32", "indices": "i64"}
    pointers |= {"order": "i32"}
    pointers |= {"qweight": "u8" if hqq and layout.bits != 3 else "i32", "zeros": dtype if has_float_zeros else "i32"}
    constants = {name: variant[name] for name in kernel.arg_names if name in variant}
    signature = {name: f"*{pointers[name]}" if name in pointers else "i32" for name in kernel.arg_names}
    aligned = [index for index, name in enumerate(kernel.arg_names) if name in pointers]
    if triton_release() < (3, 3):
        signature = {name: kind for name, kind in signature.items() if name not in constants}
        if triton_release() < (3, 2):
            hints = triton.compiler.AttrsDescriptor(tuple(aligned), ())
        else:
            hints = triton.backends.compiler.AttrsDescriptor.from_hints(dict.fromkeys(aligned, 16))
    else:
        signature |= dict.fromkeys(constants, "constexpr")
        hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    options = {name: value for name, value in variant.items() if name not in constants}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)


def check_main_loop(compiled, card, variant):
    loop = compiled.asm["ttgir"].split("scf.for", 1)[1].split("scf.yield", 1)[0]
    # The tensor cores of Blackwell's data-centre GPUs take a wide tile from memory only.
    is_from_memory = card.capability[0] in (10, 11) and variant["NUM_WARPS"] >= 4
    if card.unpacks_in_registers and variant["SPAN"] >= 16 and not is_from_memory:
        # The speed depends on the compiler folding every reshape; a harmless-looking edit can stop it.
        assert "local_alloc" not in loop, f"the unpacked tile passes through shared memory: {variant}"
    if re.search(r"warp_group_dot_wait.*pendings = [1-9]", loop):
        ptx = compiled.asm["ptx"]
        last_product = ptx.rindex("wgmma.mma_async")
        first_scaling = re.search(r"mul\.f16x2|0x80008000", ptx).start()
        assert "wgmma.wait_group.sync.aligned 0" in ptx[:first_scaling] and first_scaling < last_product
        products = re.findall(r"HGMMA.*", compiled.asm["sass"])
        assert not all("gsb0" in product for product in products), f"each product waits for the last: {variant}"


def card_of(sm):
    return GpuInfo(divmod(sm, 10), 100, triton_release())


def layouts_for(card):
    return [name for name, (_, _, dtype) in LAYOUTS.items() if dtype == "fp16" or card.converts_bfloat16]


def jobs_for(card):
    """Yields a layout's name, a kernel and its variant."""
    from compat_patches.kernels.triton.matmul.jit.act_order_gemv import act_order_gemv_kernel
    from compat_patches.kernels.triton.matmul.jit.dequantize import dequantize_kernel
    from compat_patches.kernels.triton.matmul.jit.grouped import grouped_kernel
    from compat_patches.kernels.triton.matmul.jit.matmul import matmul_kernel
    from compat_patches.kernels.triton.moe import FOR_ROUTE
    from compat_patches.kernels.triton.moe.jit import combine_kernel, route_kernel
    from compat_patches.kernels.triton.runtime.options import for_elementwise

    for name in layouts_for(card):
        layout, act_order, dtype = LAYOUTS[name]
        tiling = tiling_of(layout)
        tiles = tiling.usable_tiles(act_order, card, torch.float16 if dtype == "fp16" else torch.bfloat16)
        special = [tile for tile in tiles if tile.is_gemv and act_order]
        variants = [constexprs.for_matmul(tiling, act_order, tile, card) for tile in tiles if tile not in special]
        jobs = [(matmul_kernel, variant) for variant in variants]
        jobs += [(act_order_gemv_kernel, constexprs.for_act_order_gemv(tiling, tile)) for tile in special]
        if name == "awq":  # the grouped kernel has the matmul kernel's loop, so one layout shows that it compiles
            jobs += [(grouped_kernel, {**variant, "MOE": True, "HAS_GAPS": False}) for variant in variants]
            jobs += [(grouped_kernel, {**variants[0], "MOE": moe, "HAS_GAPS": moe}) for moe in (False, True)]
            jobs += [(route_kernel, FOR_ROUTE)]
            jobs += [(combine_kernel, for_elementwise(4096, card, RANKS=4))]
        for kernel, variant in [*jobs, (dequantize_kernel, constexprs.for_dequantize(tiling, act_order, card))]:
            yield name, kernel, variant


def compile_job(sm, name, kernel, variant):
    layout, _, dtype = LAYOUTS[name]
    return compile_for(sm, kernel, layout, dtype, variant)


def has_paired_integers(compiled):
    """ptxas 12.9 and 13.4 can merge two `add.s16x2` into one with a wrong operand."""
    return bool(re.search(r"\.[su]16x2", compiled.asm["ptx"]))


def check(sm, compiled, name, kernel, variant):
    assert compiled.metadata.shared <= KILOBYTES[sm] << 10, (sm, name, variant, compiled.metadata.shared)
    assert not has_paired_integers(compiled), (sm, name, variant)
    if kernel.__name__ in ("matmul_kernel", "grouped_kernel"):
        check_main_loop(compiled, card_of(sm), variant)
    print(f"{sm}:{name}")


def code_of(compiled):
    return re.sub(r"\.(target|version) .*", "", compiled.asm["ptx"]), compiled.metadata.shared


def compile_relative(sm, known):
    """Compiles each kernel's widest variant. Only if that gives the known code do the known variants stand in."""
    is_alike = {}
    for job in sorted(jobs_for(card_of(sm)), key=lambda job: (job[0] != "awq", -job[2].get("BLOCK_M", 0))):
        kernel, theirs = job[1].__name__, next((compiled for other, compiled in known if other == job), None)
        compiled = theirs if theirs and is_alike.get(kernel) else compile_job(sm, *job)
        if theirs:
            is_alike.setdefault(kernel, code_of(compiled) == code_of(theirs))
        check(sm, compiled, *job)


def compile_all(sm):
    known = [(job, compile_job(sm, *job)) for job in jobs_for(card_of(sm))]
    for job, compiled in known:
        check(sm, compiled, *job)
    for relative in RELATIVES[sm]:
        compile_relative(relative, known)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the other tests compile and run the kernels")
@pytest.mark.parametrize("sm", RELATIVES)
def test_every_tile_compiles_and_fits(sm):
    if sm >= 100 and triton_release() < (3, 7):
        pytest.skip("this release of Triton does not know every Blackwell GPU")
    compiled = set(in_fresh_process(compile_all, sm).stdout.split())
    assert compiled >= {f"{each}:{name}" for each in (sm, *RELATIVES[sm]) for name in layouts_for(card_of(each))}


def compile_three_bits():
    from compat_patches.kernels.triton.matmul.jit.matmul import matmul_kernel

    layout, card = GptqLayout(3, 128, 256, 32, 0), card_of(90)
    variant = constexprs.for_matmul(tiling_of(layout), False, tiling_of(layout).tiles(False, card)[0], card)
    print(has_paired_integers(compile_for(90, matmul_kernel, layout, "fp16", variant)))


@pytest.mark.slow
@pytest.mark.skipif(triton_release() < (3, 8), reason="older releases of Triton do not pair up integers here")
def test_three_bit_positions_are_not_computed_in_pairs():
    assert in_fresh_process(compile_three_bits).stdout.split() == ["False"]
