import re
import textwrap

import pytest

from compat_patches.cli.explain import LIMIT_MB
from compat_patches.engine.declarations import built_in_patches

from .errors import CURED, LOAD, LOOK_ALIKES, POINTER, TWO_DEVICES, UNRELATED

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


@pytest.mark.slow
def test_a_log_is_read_to_its_end_or_refused_by_the_stated_limit(command):
    line = b"{'loss': 0.5, 'step': 7}\n"
    log = line * (LIMIT_MB * 10**6 // len(line) - 10) + POINTER.encode()
    assert "triton.device-guard" in named(command("explain", stdin=log))
    refused = command("explain", stdin=log + line * 10)
    assert refused.returncode == 2 and f"at most {LIMIT_MB} MB" in refused.stderr


WARNING = "CUDA extension not installed.\n"
UNKNOWN = traceback("KeyError: 'input_ids'", "auto_gptq/modeling/_base.py:generate")
OUR_LOADER = "compat_patches/patches/transformers/loading/hooks.py:from_pretrained"
NO_CONFIG = "NameError: name 'QuantizeConfig' is not defined"


@pytest.mark.parametrize(
    "log",
    [WARNING + UNKNOWN, UNKNOWN + WARNING, WARNING + "KeyError: 0", f"{UNKNOWN}WARNING:root:{POINTER}\n"],
    ids=["before", "after", "no traceback", "logged later"],
)
def test_a_warning_is_not_the_cause_of_an_error(command, log):
    result = command("explain", log)
    assert (result.returncode, named(result)) == (1, [])


def test_a_warning_alone_is_called_one(command):
    result = command("explain", WARNING)
    assert result.stdout.startswith("This is a warning") and named(result) == ["auto-gptq.fast-kernel"]


def test_the_last_error_counts_unless_it_is_a_launchers_or_is_chained(command):
    known = traceback(*CURED["autoawq.device-guard"][0])
    survived = command("explain", known + UNKNOWN)
    assert survived.returncode == 1 and survived.stdout.startswith("No patch matches the last error")
    launcher = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:", "torch/run.py:main")
    for sequel in (launcher, f"\nThe above exception was the direct cause of the following exception:\n\n{UNKNOWN}"):
        assert command("explain", known + sequel).returncode == 0


def test_a_patch_that_was_on_is_not_promised_and_nor_is_the_import(command):
    dense = command("explain", traceback(NO_CONFIG, f"{OUR_LOADER} {LOAD} optimum/gptq/quantizer.py:__init__"))
    assert named(dense) == ["transformers.quantize-gptq"] and "import compat_patches" not in dense.stdout
    missing = command("explain", traceback("OSError: Error no file named model.safetensors", f"{OUR_LOADER} {LOAD}"))
    assert missing.returncode == 1 and "no import is missing" in missing.stdout
    assert "import compat_patches" in command("explain", traceback(NO_CONFIG, LOAD)).stdout


def test_a_cure_that_is_not_sure_says_so(command, patches):
    missing = command("explain", traceback("OSError: Error no file named model.safetensors", LOAD))
    assert "Limit: It cures this only if" in missing.stdout
    merge = command("explain", "ValueError: Cannot merge LORA layers when the model is gptq quantized")
    assert "`merge_adapter()` stays refused" in " ".join(merge.stdout.split())
    frames = f"{LOAD} transformers/quantizers/quantizer_awq.py:validate_environment"
    unknown = command("explain", traceback("TypeError: something new", frames))
    assert named(unknown) == ["transformers.load-quantized"] and "not certain" in unknown.stdout
    assert command("explain", traceback("RuntimeError: CUDA out of memory", frames)).returncode == 1
    patches(COMPAT_PATCHES_DISABLE="transformers.load-quantized")
    assert "expect no cure" in " ".join(command("explain", traceback("TypeError: new", frames)).stdout.split())
