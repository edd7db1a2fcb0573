"""Compiles every shipped tile for real cards. That needs no GPU, but a process without the interpreter."""

import re

import pytest
import torch

from compat_patches.kernels.cards import Card, triton_release
from compat_patches.kernels.layouts import Layout
from compat_patches.kernels.tiles import fused_tiles
from compat_patches.kernels.variants import (
    ROUTE_VARIANT,
    combine_variant,
    dequantize_variant,
    gathering_variant,
    matmul_variant,
    row_variant,
)
from tests.processes import in_fresh_process

SHARED_MEMORY = {70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
# Of each family of tiles, the layout that needs the most shared memory, and the common ones.
LAYOUTS = {
    "awq": (Layout("awq", 4, 4096, 4096, 128), False, "fp16"),
    "gptq-bf16": (Layout("gptq", 4, 4096, 4096, 128, 1), False, "bf16"),
    "gptq-8-bits-group-16": (Layout("gptq", 8, 4096, 4096, 16, 1), False, "fp16"),
    "gptq-8-bits-act-order": (Layout("gptq", 8, 4096, 4096, 128, 1), True, "fp16"),
    "hqq-3-bits": (Layout("hqq", 3, 4096, 4096, 64), False, "fp16"),
    "hqq-4-bits": (Layout("hqq", 4, 4096, 4096, 64), False, "fp16"),
    "hqq-tiny-groups": (Layout("hqq", 3, 4096, 4096, 4), False, "fp16"),
}


def compile_for(sm, kernel, layout, dtype, variant):
    import triton
    from triton.backends.compiler import GPUTarget

    hqq = layout.format == "hqq"
    pointers = dict.fromkeys(("x", "out", "scales", "bias", "results", "shares", "both"), dtype)
    pointers |= {"scratch": "fp32", "g_idx": "i32", "chosen": "i64", "routing": "i32"}
    pointers |= {"qweight": "u8" if hqq and layout.bits != 3 else "i32", "zeros": dtype if hqq else "i32"}
    constants = {name: variant[name] for name in kernel.arg_names if name in variant}
    signature = {name: f"*{pointers[name]}" if name in pointers else "i32" for name in kernel.arg_names}
    aligned = [index for index, name in enumerate(kernel.arg_names) if name in pointers]
    if triton_release() < (3, 2):
        signature = {name: kind for name, kind in signature.items() if name not in constants}
        hints = triton.compiler.AttrsDescriptor(tuple(aligned), ())
    else:
        signature |= dict.fromkeys(constants, "constexpr")
        hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    options = {name: value for name, value in variant.items() if name not in constants}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)


def check_main_loop(compiled, card, variant):
    loop = compiled.asm["ttgir"].split("scf.for", 1)[1].split("scf.yield", 1)[0]
    if card.unpacks_in_registers and variant["SPAN"] >= 16:
        # The speed depends on the compiler folding every reshape; a harmless-looking edit can stop it.
        assert "local_alloc" not in loop, f"the unpacked tile passes through shared memory: {variant}"
    if re.search(r"warp_group_dot_wait.*pendings = [1-9]", loop):
        ptx = compiled.asm["ptx"]
        last_product = ptx.rindex("wgmma.mma_async")
        first_scaling = re.search(r"mul\.f16x2|0x80008000", ptx).start()
        assert "wgmma.wait_group.sync.aligned 0" in ptx[:first_scaling] and first_scaling < last_product
        products = re.findall(r"HGMMA.*", compiled.asm["sass"])
        assert not all("gsb0" in product for product in products), f"each product waits for the last: {variant}"


def compile_all(sm):
    from compat_patches.kernels.triton.dequantize import dequantize_kernel
    from compat_patches.kernels.triton.gathering import gathering_kernel
    from compat_patches.kernels.triton.grouped import combine_kernel, grouped_kernel, route_kernel, silu_kernel
    from compat_patches.kernels.triton.matmul import matmul_kernel

    card = Card(divmod(sm, 10), 100, triton_release())
    for name, (layout, act_order, dtype) in LAYOUTS.items():
        if dtype == "bf16" and sm < 80:
            continue
        tiles = fused_tiles(layout, act_order, card)
        jobs = [(matmul_kernel, matmul_variant(layout, act_order, tile, card)) for tile in tiles if not tile.gathers]
        jobs += [(gathering_kernel, gathering_variant(layout, tile)) for tile in tiles if tile.gathers]
        if name == "awq":  # the grouped kernel has the fused one's loop, so one layout shows that it compiles
            jobs += [(grouped_kernel, matmul_variant(layout, act_order, tile, card, overlap=False)) for tile in tiles]
            jobs += [(route_kernel, ROUTE_VARIANT), (combine_kernel, combine_variant(layout))]
            jobs += [(silu_kernel, row_variant(layout))]
        for kernel, variant in [*jobs, (dequantize_kernel, dequantize_variant(layout, act_order, card))]:
            compiled = compile_for(sm, kernel, layout, dtype, variant)
            assert compiled.metadata.shared <= SHARED_MEMORY[sm], (name, variant, compiled.metadata.shared)
            if kernel in (matmul_kernel, grouped_kernel):
                check_main_loop(compiled, card, variant)
            print(name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the other tests compile and run the kernels")
@pytest.mark.parametrize("sm", SHARED_MEMORY)
def test_every_tile_compiles_and_fits(sm):
    compiled = set(in_fresh_process(compile_all, sm).stdout.split())
    assert compiled >= LAYOUTS.keys() - {"gptq-bf16"}
