import re

import pytest

from compat_patches.patches.probes.tiny import tiny_model, tiny_tokenizer
from tests.patches.libraries import upstream
from tests.processes import run_python

EXAMPLE = "examples/answer_a_question.py"


def answers(*arguments):
    return re.findall(r"^Answer [^:]+: (.*)", run_python(EXAMPLE, *arguments).stdout, re.MULTILINE)


@pytest.mark.slow
def test_the_answer_survives_saving_and_a_quantized_model_is_only_loaded(tmp_path):
    upstream("awq")
    for part in (tiny_model("qwen2"), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "dense")
    packed, loaded = answers(tmp_path / "dense", "--output", tmp_path / "packed")
    assert [packed] == [loaded] == answers(tmp_path / "packed")
