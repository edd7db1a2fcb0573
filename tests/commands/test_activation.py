"""`run`, `enable` and `disable`, from a wheel in an environment that has no torch."""

import json
import os
import signal

import pytest

from tests.environments import Environment

pytestmark = pytest.mark.slow

IS_ON = "import sys; print('compat_patches' in sys.modules)"
RUN = ("compat-patches", "run", "--")


@pytest.fixture
def enabled(installed):
    installed.run("compat-patches", "enable")
    yield installed
    installed.run("compat-patches", "disable")


def test_run_reaches_every_python_below_the_command(installed):
    grandchild = f"import subprocess; subprocess.run(['python', '-c', {IS_ON!r}])"
    result = installed.run(*RUN, "sh", "-c", 'python -c "$0"', grandchild)
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_run_leaves_arguments_input_and_the_path_as_they_are(installed, tmp_path):
    command = ("python", "-c", "import sys; print(sys.argv, sys.path, input())", "--help", "--", "two words", "")
    options = {"stdin": "typed\n", "PYTHONPATH": str(tmp_path)}
    assert installed.run(*RUN, *command, **options).stdout == installed.run(*command, **options).stdout


def test_run_passes_on_exit_codes_and_signals(installed):
    installed.run(*RUN, "python", "-c", "raise SystemExit(7)", exit_code=7)
    installed.run(*RUN, "sh", "-c", "kill -PIPE $$", exit_code=-signal.SIGPIPE)
    code = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(9)); print(flush=True); input()"
    with installed.start(*RUN, "python", "-c", code) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 9


def test_run_fails_as_a_shell_does(installed):
    assert "cannot run no-such-program" in installed.run(*RUN, "no-such-program", exit_code=127).stderr
    assert "Permission denied" in installed.run(*RUN, "./pyvenv.cfg", exit_code=126).stderr


def test_run_chains_to_the_sitecustomize_that_it_hides(installed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1; owner = 'theirs'")
    code = f"{IS_ON}; import sitecustomize; print(sitecustomize.owner, sys.runs)"
    for command in (RUN, RUN * 2):
        assert installed.run(*command, "python", "-c", code, PYTHONPATH=str(tmp_path)).stdout == "True\ntheirs 1\n"


def test_a_broken_sitecustomize_is_reported_and_the_patches_still_go_on(installed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import absent")
    result = installed.run(*RUN, "env", "python", "-c", IS_ON, PYTHONPATH=str(tmp_path))
    assert result.stdout == "True\n"
    assert result.stderr.count("No module named 'absent'") == 2  # the launcher's Python, and the command's


def test_enable_and_disable_can_be_repeated_and_leave_nothing_behind(installed):
    before = set(installed.site_packages.iterdir())
    for command, state in [("enable", True), ("enable", True), ("disable", False), ("disable", False)]:
        installed.run("compat-patches", command)
        started = installed.run("python", "-I", "-c", IS_ON)
        assert (started.stdout, started.stderr) == (f"{state}\n", "")
        assert json.loads(installed.run("compat-patches", "--json").stdout)["enabled"] is state
    assert set(installed.site_packages.iterdir()) == before


def test_the_switch_overrules_enable(enabled):
    code = "import sys; print({status.state for status in sys.modules['compat_patches'].status()})"
    assert enabled.run("python", "-c", code, COMPAT_PATCHES="0").stdout == "{'disabled'}\n"


def test_after_an_uninstall_the_enabled_file_does_and_prints_nothing(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel)
    environment.run("compat-patches", "enable")
    environment.pip("uninstall", "--yes", "compat-patches")
    assert list(environment.site_packages.glob("*.pth"))
    started = environment.run("python", "-c", "import sys; print([name for name in sys.modules if 'patches' in name])")
    assert (started.stdout, started.stderr) == ("[]\n", "")


def test_enable_in_a_read_only_environment_says_so_and_changes_nothing(installed):
    heeding_permissions = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
    before = set(installed.site_packages.iterdir())
    installed.site_packages.chmod(0o555)
    try:
        result = installed.run(*heeding_permissions, "compat-patches", "enable", exit_code=1)
    finally:
        installed.site_packages.chmod(0o755)
    assert "Permission denied. Nothing was changed" in result.stderr and result.stderr.count("\n") == 1
    assert set(installed.site_packages.iterdir()) == before
