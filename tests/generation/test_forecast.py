"""What `check` says of a family's `generate` is what a call then does."""

import re

import pytest
import transformers

from compat_patches.patches.transformers.loading.forecast import SEEN_TO_RUN_EAGERLY, obstacle_in_family
from compat_patches.patches.transformers.loading.inspection import inspect_model
from tests.conftest import GPUS
from tests.loading.test_stacks import CASES, make_stacked

from .any_family import packed_model
from .runs import STEPS, check_eager, check_fast, load
from .sweep import PAGE

EAGER = {
    "mamba": {},
    "falcon": {"alibi": True},
    "bloom": {},
    "llama": {"use_cache": False},
    "recurrent_gemma": {"num_hidden_layers": 4, "lru_width": 64},
}


def assert_forecast(model, is_fast):
    assert (obstacle_in_family(model) is None) == is_fast
    assert inspect_model(model.name_or_path, None, False).generate.startswith("fast") == bool(is_fast and GPUS)


def test_gpt_oss_from_its_own_files_is_fast(tmp_path):
    model = make_stacked(tmp_path, *CASES["gpt-oss"]).load()
    assert_forecast(model, is_fast=True)
    check_fast(model if GPUS else model._apply(lambda tensor: tensor.clone()), steps=STEPS if GPUS else 2)


@pytest.mark.parametrize(("family", "settings"), EAGER.items())
def test_a_family_that_runs_eagerly(family, settings, tmp_path):
    if family == "recurrent_gemma" and transformers.__version__ < "4.50":
        pytest.skip("this release cannot generate with it")
    model = load(tmp_path, family, **settings)
    assert_forecast(model, is_fast=False)
    check_eager(model, "generate ran eagerly", steps=3)


def swept_as_eager():
    rows = re.findall(r"^\| Eager: .* \| (.*) \|$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    return re.findall("`(.+?)`", " ".join(rows))


def test_the_forecast_lists_only_families_that_the_sweep_saw_run_eagerly():
    assert set().union(*SEEN_TO_RUN_EAGERLY.values()) - {*swept_as_eager()} == set()


@pytest.mark.slow
def test_the_forecast_knows_each_family_that_the_sweep_saw_run_eagerly():
    if f"On transformers {transformers.__version__}." not in PAGE.read_text(encoding="utf-8"):
        pytest.skip("the sweep ran on another release")
    unlisted = set(swept_as_eager()).difference(*SEEN_TO_RUN_EAGERLY.values())
    assert unlisted and [family for family in unlisted if obstacle_in_family(packed_model(family)) is None] == []
