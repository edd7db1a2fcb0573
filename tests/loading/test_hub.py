"""Loading from the Hub. Its address is read at import, so the cases of hub_cases.py share one fresh process."""

import ast
import importlib
import json
import os
import traceback
from pathlib import Path

import pytest

from tests.processes import in_fresh_process

from .hub import serving

_TREE = ast.parse(Path(__file__).with_name("hub_cases.py").read_bytes())
CASES = [node.name for node in _TREE.body if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")]


def run_cases(folder):
    failures = {}
    with serving(Path(folder, "cache")) as (hub, variables):
        os.environ.update(variables)
        cases = importlib.import_module("tests.loading.hub_cases")
        for name in CASES:
            hub.failing.clear(), hub.requests.clear()
            try:
                getattr(cases, name)(hub, Path(folder, name))
            except BaseException:
                failures[name] = traceback.format_exc()
    Path(folder, "failures.json").write_text(json.dumps(failures))


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    in_fresh_process(run_cases, str(folder))
    return json.loads((folder / "failures.json").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_on_the_hub(case, failures):
    assert case not in failures, failures[case]
