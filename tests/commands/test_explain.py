import re
import textwrap

import pytest

from compat_patches.cli.explain import LIMIT_MB
from compat_patches.engine.declarations import built_in_patches

from .errors import CURED, LOOK_ALIKES, POINTER, TWO_DEVICES, UNRELATED

PATCHES = {patch.id: patch for patch, _ in built_in_patches()}
CASES = [(patch_id, *case) for patch_id, cases in CURED.items() for case in cases]
PYTHON = '  File "/home/me/env/lib/python3.10/site-packages/{}", line 71, in {}\n    {}\n'
IPYTHON = "File \x1b[0;32m~/env/site-packages/{}:71\x1b[0m, in \x1b[0;36mOwner.{}\x1b[0;34m(self)\x1b[0m\n---> 71 {}\n"


def traceback(message, frames, style=PYTHON):
    lines = [style.format(*frame.split(":"), "call()") for frame in frames.split()]
    return f"Traceback (most recent call last):\n{''.join(lines)}{message}\n"


def named(result):
    return [line for line in result.stdout.splitlines() if line in PATCHES]


@pytest.mark.parametrize(("patch_id", "message", "frames"), CASES, ids=[case[0] for case in CASES])
def test_each_cured_error_leads_to_its_patch(command, patch_id, message, frames):
    for style in (PYTHON, IPYTHON):
        result = command("explain", stdin=traceback(message, frames, style).encode())
        assert (result.returncode, named(result)[:1]) == (0, [patch_id])
        assert result.stdout.startswith("The message and its traceback match")
    alone = command("explain", message)
    assert patch_id in named(alone) and "to be sure" in alone.stdout


@pytest.mark.parametrize("text", [*UNRELATED, *(traceback(*case) for case in LOOK_ALIKES)], ids=lambda text: text[-50:])
def test_other_errors_get_no_guess(command, text):
    result = command("explain", text)
    assert result.returncode == 1 and result.stdout.startswith("No patch matches this error.")
    assert not any(patch_id in result.stdout for patch_id in PATCHES)


@pytest.mark.parametrize("patch_id", [patch.id for patch in PATCHES.values() if re.match(r"\w*Error: ", patch.symptom)])
def test_a_symptom_that_is_an_error_leads_to_its_patch(command, patch_id):
    assert patch_id in named(command("explain", PATCHES[patch_id].symptom))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").replace("/", "\\").encode(),
        lambda text: ("caf\xe9\0\n" + text).encode("latin-1"),
        lambda text: textwrap.indent(text, "[rank1]: ").encode(),
        lambda text: "\n".join(
            f"│ {line} │" for line in textwrap.wrap(text, 24, break_long_words=False, break_on_hyphens=False)
        ).encode(),
        lambda text: (traceback(*LOOK_ALIKES[0]) + "step 1\n" * 1000 + text + "exit 1\n").encode(),
    ],
    ids=["windows", "not utf-8", "torchrun", "boxed", "in a log"],
)
def test_the_way_a_traceback_was_saved_does_not_matter(command, saved):
    text = traceback(*CURED["autoawq.device-guard"][0])
    clean = command("explain", stdin=text.encode())
    assert named(clean) == ["autoawq.device-guard", "triton.device-guard"]
    assert command("explain", stdin=saved(text)).stdout == clean.stdout


def test_one_traceback_lends_no_clue_to_the_next(command):
    log = traceback("KeyError: 0", CURED["transformers.rotary-device"][0][1]) + traceback(TWO_DEVICES, "train.py:main")
    assert command("explain", log).returncode == 1


def test_a_warning_is_no_frame_and_words_are_no_options(command):
    result = command("explain", "--json", "/env/hub.py:12: FutureWarning: soon gone\n", *POINTER.split())
    assert "triton.device-guard" in named(result)


def test_an_id_gives_the_cause_link_releases_and_state(command, patches):
    patches(COMPAT_PATCHES_DISABLE="autoawq.device-guard")
    patch, text = PATCHES["autoawq.device-guard"], " ".join(command("explain", "AutoAWQ.Device-Guard").stdout.split())
    assert patch.cause in text and patch.upstream in text
    assert re.search(r"Affects: autoawq from [\d.]+, until [\d.]+", text)
    assert text.endswith("Here: disabled (named in COMPAT_PATCHES_DISABLE)")
    assert named(command("explain", "*")) == list(PATCHES)


def test_a_log_is_read_to_its_end_or_refused_by_the_stated_limit(command):
    line = b"{'loss': 0.5, 'step': 7}\n"
    log = line * (LIMIT_MB * 10**6 // len(line) - 10) + POINTER.encode()
    assert "triton.device-guard" in named(command("explain", stdin=log))
    refused = command("explain", stdin=log + line * 10)
    assert refused.returncode == 2 and f"at most {LIMIT_MB} MB" in refused.stderr
