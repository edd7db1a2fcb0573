import re

import pytest

from compat_patches.engine.versions import ranges
from compat_patches.patches.probes.tiny import tiny_tokenizer, write_checkpoint
from compat_patches.version_matrix import pages, results
from tests.processes import ROOT, run_python

README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def test_the_generated_pages_are_current():
    for name, text in pages.render(results.read_all()).items():
        assert PAGES[name].read_text(encoding="utf-8") == text, "run: python -m version_matrix --pages"


@pytest.mark.parametrize("name", PAGES)
def test_links_and_patch_ids_lead_somewhere(name):
    text = PAGES[name].read_text(encoding="utf-8")
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []
    patch_ids = re.findall(r"`((?:autoawq|auto-gptq|bitsandbytes|transformers|triton|peft)\.[a-z0-9]+-[a-z-]+)`", text)
    assert set(patch_ids) <= {*ranges()}


@pytest.mark.slow
def test_the_readmes_script_runs_on_a_tiny_model(tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    write_checkpoint(tmp_path, "awq", "mixtral")
    tiny_tokenizer().save_pretrained(tmp_path)
    script, replaced = re.subn(r'(?<=^name = )".*"', repr(str(tmp_path)), script, flags=re.MULTILINE)
    assert replaced == 1 and run_python("-c", script).stdout.startswith("The capital of France is")


@pytest.mark.parametrize("line", re.findall(r"^compat-patches [^#\n]+", README, re.MULTILINE))
def test_the_readmes_commands_run(installed, line):
    (installed.folder / "script.py").write_text("import sys; print('compat_patches' in sys.modules or sys.exit(1))")
    assert installed.run("sh", "-c", line).stdout
