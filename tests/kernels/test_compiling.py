"""Compiles the registry's examples for real cards. That needs no GPU, but a process without the interpreter."""

import re

import pytest
import torch

from compat_patches.kernels.device import triton_release
from compat_patches.kernels.triton import catalogue
from compat_patches.kernels.triton.formats.tiles import Tile
from compat_patches.kernels.triton.matmul.schedules import PipelinedTile, architecture_of
from tests.processes import in_fresh_process

from .compiling import card_of, compile_for

# The shared memory of a multiprocessor. From Ampere on, CUDA takes 1 KB of it for each program.
KILOBYTES = {
    70: 96,
    75: 64,
    80: 164,
    86: 100,
    87: 164,
    89: 100,
    90: 228,
    100: 228,
    103: 228,
    110: 228,
    120: 100,
    121: 100,
}
# A GPU, and those for which Triton writes the same code. `compile_relative` does not take that on trust.
RELATIVES = {70: (), 75: (), 86: (80, 87, 89), 90: (), 100: (103, 110), 120: (121,)}


def tile_of(variant):
    return variant.subject[1] if "META" in variant.constexprs else None


def check_main_loop(compiled, card, variant):
    loop, meta = (
        compiled.asm["ttgir"].split("scf.for", 1)[1].split("scf.yield", 1)[0],
        variant.constexprs["META"].fields,
    )
    # The tensor cores of Blackwell's data-centre GPUs take a wide tile from memory only.
    is_from_memory = card.capability[0] in (10, 11) and meta["NUM_WARPS"] >= 4
    if meta["LOOP"] in ("fragments", "diagonal", "preloaded"):
        assert "convert_layout" not in loop, f"a fragment leaves its thread: {variant}"
    elif card.unpacks_in_registers and meta["SPAN"] >= 16 and not is_from_memory:
        # The speed depends on the compiler folding every reshape; a harmless-looking edit can stop it.
        assert "local_alloc" not in loop, f"the unpacked tile passes through shared memory: {variant}"
    if re.search(r"warp_group_dot_wait.*pendings = [1-9]", loop):
        ptx = compiled.asm["ptx"]
        last_product = ptx.rindex("wgmma.mma_async")
        first_scaling = re.search(r"mul\.f16x2|0x80008000", ptx).start()
        assert "wgmma.wait_group.sync.aligned 0" in ptx[:first_scaling] and first_scaling < last_product
        check_overlap(compiled, variant)


def check_overlap(compiled, variant):
    products = re.findall(r"HGMMA.*", compiled.asm["sass"])
    assert not all("gsb0" in product for product in products), f"each product waits for the last: {variant}"


def check(sm, variant, compiled):
    card, tile, resident = card_of(sm), tile_of(variant), 1
    if isinstance(tile, PipelinedTile):
        resident = architecture_of(card).resident
        assert variant.constexprs["META"].fields["NUM_STAGES"] >= 3
        if sm == 90:
            check_overlap(compiled, variant)
    elif isinstance(tile, Tile) and tile.block_m:
        resident = tile.resident
        check_main_loop(compiled, card, variant)
    needed = resident * (compiled.metadata.shared + 1024 * (sm >= 80))
    assert needed <= KILOBYTES[sm] << 10, (
        f"{resident} programs of {compiled.metadata.shared} bytes on sm_{sm}: {variant}"
    )
    # ptxas 12.9 and 13.4 can merge two `add.s16x2` into one with a wrong operand.
    assert not re.search(r"\.[su]16x2", compiled.asm["ptx"]), f"it pairs up integers: {variant}"
    print(f"{sm}:{variant.name}")


def code_of(compiled):
    return re.sub(r"\.(target|version) .*", "", compiled.asm["ptx"]), compiled.metadata.shared


def examples_for(sm):
    """Blackwell's tiles are Ampere's and Volta's are Turing's, so they get a third of the many products."""
    examples = catalogue.examples(card_of(sm))
    products = [variant for variant in examples if variant.name in ("matmul_kernel", "ampere_kernel")]
    left_out = set(products) - set(products[::3]) if sm == 70 or sm >= 100 else set()
    return [variant for variant in examples if variant not in left_out]


def compile_relative(sm, known):
    """Compiles each kernel's last variant. Only if that gives the known code do the known variants stand in."""
    is_alike = {}
    for variant in reversed(examples_for(sm)):
        theirs = known.get(variant.key)
        compiled = theirs if theirs and is_alike.get(variant.name) else compile_for(sm, variant)
        if theirs:
            is_alike.setdefault(variant.name, code_of(compiled) == code_of(theirs))
        known.setdefault(variant.key, compiled)
        check(sm, variant, compiled)


def compile_all(sm):
    known = {}
    for variant in examples_for(sm):
        check(sm, variant, known.setdefault(variant.key, compile_for(sm, variant)))
    for relative in RELATIVES[sm]:
        compile_relative(relative, known)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the other tests compile and run the kernels")
@pytest.mark.parametrize("sm", RELATIVES)
def test_every_example_compiles_and_fits_as_often_as_the_heuristics_assume(sm):
    if sm >= 100 and triton_release() < (3, 7):
        pytest.skip("this release of Triton does not know every Blackwell GPU")
    compiled = set(in_fresh_process(compile_all, sm).stdout.split())
    names = ("matmul_kernel", "grouped_kernel", "dequantize_kernel", "rms_norm_kernel")
    assert compiled >= {f"{each}:{name}" for each in (sm, *RELATIVES[sm]) for name in names}
