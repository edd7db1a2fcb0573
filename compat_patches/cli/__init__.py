"""The `compat-patches` command."""

from __future__ import annotations

import argparse
import fnmatch
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..engine.declarations import declared_patches
from ..engine.settings import nearest
from . import check, enable, explain, quantize, report
from .terminal import CommandError, complain, usable_streams

_COMMANDS = {
    "report": "say what is installed, what will be fast here and what is wrong (the default)",
    "explain": "find the patch for an error message, a traceback on standard input, or an id",
    "verify": "reproduce each fault with its patch off, and check it with the patch on",
    "check": "say how a model would be loaded here, or why it would be refused, without loading it",
    "quantize": "pack a model, or an adapter with its base, as a GPTQ checkpoint",
    "run": "run a command with the patches on in every Python that it starts",
    "enable": "turn the patches on whenever this environment's Python starts",
    "disable": "undo `enable`",
}
_LOOKS_LIKE_AN_ID = re.compile(r"\*|[\w*]{1,40}([.-][\w*]{1,40}){1,8}(?<!Error)")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with usable_streams():
            return _execute(_parse(list(sys.argv[1:] if arguments is None else arguments)))
    except CommandError as error:
        complain(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        return 141
    except OSError as error:  # such as a full disk behind standard output
        complain(str(error) if error.filename else f"cannot read or write: {error.strerror or error}")
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}; see `{self.prog} --help`")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="compat-patches", description="Fixes and kernels for quantized models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    commands = {name: subparsers.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()}
    for name in ("report", "verify", "check"):
        commands[name].add_argument("--json", action="store_true", help="print JSON")
    commands["report"].add_argument("--all", action="store_true", help="list each patch, with its state and reason")
    commands["verify"].add_argument("ids", nargs="*", metavar="ID", help="an id or a glob; by default, all")
    commands["verify"].add_argument("--kernels", action="store_true", help="check the GPU kernels instead")
    commands["check"].add_argument("model", metavar="MODEL", help="a folder, or a name on the Hub")
    commands["check"].add_argument("--revision", help="a branch, tag or commit on the Hub")
    commands["check"].add_argument("--trust-remote-code", action="store_true", help="run the model's own Python files")
    quantize.add_arguments(commands["quantize"])
    commands["explain"].add_argument("words", nargs="*", metavar="TEXT", help="by default, standard input")
    commands["run"].add_argument("words", nargs="*", metavar="COMMAND", help="for example: -- python script.py")

    command, *rest = ["report", *arguments] if {*arguments} <= {"--json", "--all"} else arguments
    if command in ("explain", "run") and rest not in (["-h"], ["--help"]):
        # These words are the user's own, however much they look like options.
        return argparse.Namespace(command=command, words=rest[1:] if rest[:1] == ["--"] else rest)
    if command not in (*commands, "-h", "--help", "--version"):
        raise CommandError(f"there is no command {command!r}; the nearest is {nearest(command.lower(), commands)}")
    return parser.parse_args([command, *rest])


def _execute(options: argparse.Namespace) -> int:
    if options.command == "run":
        return enable.run(options.words)
    if options.command == "verify" and options.kernels:
        if options.ids:
            raise CommandError("--kernels checks all kernels, and takes no ids")
        from . import verify_kernels

        return verify_kernels.main(options.json)
    if options.command == "verify":
        ids = _select(options.ids)
        from . import verify

        return verify.main(ids, options.json)
    if options.command == "check":
        return check.main(options)
    if options.command == "quantize":
        return quantize.main(options)
    if options.command == "explain":
        return _explain(options.words)
    if options.command == "report":
        return report.main(options.json, options.all)
    print(enable.enable() if options.command == "enable" else enable.disable())
    return 0


def _explain(words: list[str]) -> int:
    if len(words) == 1 and os.path.isfile(words[0]):
        raise CommandError(f"explain takes text; for a file, use: compat-patches explain < {shlex.quote(words[0])}")
    text = explain.read_standard_input() if words in ([], ["-"]) else " ".join(words)
    if _LOOKS_LIKE_AN_ID.fullmatch(text.strip()):
        return explain.explain_ids(_select([text]))
    return explain.explain_error(text)


def _select(patterns: list[str]) -> list[str]:
    """Ids are written as in COMPAT_PATCHES_DISABLE."""
    ids = [patch.id for patch, _ in declared_patches()]
    selected = []
    for pattern in " ".join(patterns).lower().replace(",", " ").split():
        found = fnmatch.filter(ids, pattern)
        if not found:
            raise CommandError(f"there is no patch {pattern!r}; the nearest is {nearest(pattern, ids)}")
        selected += found
    return list(dict.fromkeys(selected))
