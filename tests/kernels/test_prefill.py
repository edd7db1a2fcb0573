"""A prompt's attention, against torch's in float64."""

import pytest
import torch

from compat_patches.kernels.triton import prefill
from compat_patches.kernels.triton.attention import Prologue, Scores
from compat_patches.kernels.triton.attention.table import NO_WINDOW, KVTable, LayerCache
from tests.conftest import GPUS
from tests.oracle import TOLERANCE, relative_error

from .test_decoding import skip_unless_supported

SCALE = 8 if GPUS else 1
CASES = {
    "no-past": {},
    "past-and-holes": {"past": 140, "hidden": [0, 1, 70]},
    "window": {"past": 30 * SCALE, "window": 20 * SCALE},
    "bf16-odd-width": {"dtype": torch.bfloat16, "width": 80},
    "fp32": {"dtype": torch.float32},
}


@pytest.mark.parametrize("case", CASES)
def test_it_appends_the_tokens_and_attends_causally(case, device):
    case, tokens = CASES[case], 37 * SCALE
    past, window, width = case.get("past", 0), case.get("window", NO_WINDOW), case.get("width", 32)
    dtype, counts = case.get("dtype", torch.float16), [tokens, tokens - 5]
    skip_unless_supported(dtype, device)
    q = torch.randn(2, tokens, 2, width, device=device).to(dtype)
    whole = torch.randn(2, 2, 1, past + tokens, width, device=device).to(dtype)  # the keys and the values
    cache = LayerCache(
        *(each.index_fill(2, torch.arange(past, past + tokens, device=device), torch.nan) for each in whole), window
    )
    mask, blocks = (
        torch.ones(2, past + tokens, dtype=torch.bool, device=device),
        torch.arange(2, device=device)[:, None],
    )
    mask[1, case.get("hidden", [])] = False
    table = KVTable({0: cache.spec}, 2, 0, q.device)
    table.point_at({0: cache}, blocks, mask if "hidden" in case else None)
    table.set_lengths([past] * 2, counts, [0, 1])

    k, v = (each[:, :, past:].transpose(1, 2).flatten(0, 1) for each in whole)
    out = prefill.attend(q.flatten(0, 1), k, v, table, 0, Scores(width**-0.5), Prologue()).view_as(q)

    age = torch.arange(past, past + tokens, device=device)[:, None] - torch.arange(past + tokens, device=device)
    visible = mask[:, None, None] & (age >= 0) & (age < window)
    scores = (q.transpose(1, 2).double() @ whole[0].double().mT * width**-0.5).masked_fill(~visible, -torch.inf)
    exact = (scores.softmax(-1) @ whole[1].double()).transpose(1, 2)
    for n, count in enumerate(counts):
        assert relative_error(out[n, :count].flatten(1), exact[n, :count].flatten(1)) < 1.5 * TOLERANCE[dtype]
        assert not out[n, count:].any()
        for stored, expected in zip(cache, whole):
            assert torch.equal(stored[n, :, : past + count], expected[n, :, : past + count])
            assert stored[n, :, past + count :].isnan().all()
