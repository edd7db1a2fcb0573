import re

import pytest

from compat_patches.patches.probes.tiny import tiny_model, tiny_tokenizer
from tests.processes import run_python

WITHOUT_OTHER_LIBRARIES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["awq", "auto_gptq", "gptqmodel", "optimum", "peft"]))
runpy.run_path("examples/answer_a_question.py", run_name="__main__")
"""


def answer(*arguments):
    result = run_python("-c", WITHOUT_OTHER_LIBRARIES, *arguments, TQDM_DISABLE="1")
    assert len(result.stderr.splitlines()) < 5, result.stderr
    return re.search(r"^Answer: (.+)", result.stdout, re.MULTILINE | re.DOTALL)[1]


@pytest.mark.slow
def test_it_answers_quietly_and_a_quantized_model_is_only_loaded(tmp_path):
    for part in (tiny_model("qwen2"), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "dense")
    assert answer(tmp_path / "dense", "--output", tmp_path / "packed") == answer(tmp_path / "packed")
