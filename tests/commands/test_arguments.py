import pytest


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["reprot"], "the nearest is report"),
        (["VERIFY"], "the nearest is verify"),
        (["explain", "autoawq.devise-guard"], "the nearest is autoawq.device-guard"),
        (["explain", "rotary-device"], "the nearest is transformers.rotary-device"),
        (["verify", "triton.*", "autoawq.fastkernel"], "the nearest is autoawq.fast-kernel"),
        (["report", "--jsn"], "--jsn"),
        (["explain"], "needs an error message"),
        (["explain", __file__], "explain < "),
        (["run", "--"], "needs a command"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_2(command, arguments, hint):
    result = command(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert hint in result.stderr


def test_a_reader_that_stops_early_causes_no_traceback(installed):
    with installed.start("compat-patches", "report") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
