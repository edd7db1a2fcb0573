"""Savers that interleave and are killed at any file operation. The models are text files that say whose they are."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from compat_patches.checkpoints import saving
from compat_patches.checkpoints.saving import replaced  # noqa: F401  (once, not in each child)

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:compat_patches. What a killed save"),
]

USERS = {"notes.txt": "mine", "gptq_model-8bit-128g.safetensors": "another quantization"}
OPERATIONS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.link", "fcntl.flock")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write_model(folder, tag, shards):
    names = [f"model-0000{n + 1}-of-0000{shards}.safetensors" for n in range(shards)] or ["model.safetensors"]
    (folder / "config.json").write_text(json.dumps({"tag": tag, "quantization_config": {"quant_method": "awq"}}))
    for name in ("generation_config.json", *names):
        (folder / name).write_text(tag)
    if shards:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(zip(names, names))}))


def plain_load(folder):
    """Whose model transformers would load without us, or None if it would raise. Fails on a mixture."""
    try:
        tags, index = {json.loads((folder / "config.json").read_text())["tag"]}, "model.safetensors.index.json"
        is_single = (folder / "model.safetensors").exists()
        names = ["model.safetensors"] if is_single else json.loads((folder / index).read_text())["weight_map"].values()
        tags |= {(folder / name).read_text() for name in ("generation_config.json", *names)}
    except (OSError, ValueError):
        return None
    assert len(tags) == 1, f"a mixture of {tags}"
    return tags.pop()


def load(folder):
    saving.recover(folder)
    assert {name: (folder / name).read_text() for name in USERS} == USERS
    return plain_load(folder)


def save(folder, tag, shards):
    with saving.replacing_model(folder) as staged:
        write_model(staged, tag, shards)


def start(folder, shards):
    """The folder has no model if `shards` is None."""
    folder.mkdir()
    for name, text in USERS.items():
        (folder / name).write_text(text)
    if shards is not None:
        write_model(folder, "old", shards)
    return folder


class Stepped:
    """A process that stops before each file operation, and then goes on, meets an error there, or is killed."""

    def __init__(self, function, *arguments):
        (self.reached, reach), (orders, self.order) = os.pipe(), os.pipe()
        self.pid, self.exit_code = os.fork(), None
        if not self.pid:

            def stop(event, _):
                if event in OPERATIONS and os.write(reach, b".") and os.read(orders, 1) == b"!":
                    raise KeyboardInterrupt

            try:
                time.sleep = lambda seconds: None  # between two tries of the lock
                sys.addaudithook(stop)
                function(*arguments)
                os._exit(0)
            except BaseException as error:
                os._exit(2 if isinstance(error, KeyboardInterrupt) else 1)
        os.close(reach), os.close(orders)
        self._wait()

    def step(self, interrupt=False):
        os.write(self.order, b"!" if interrupt else b".")
        self._wait()

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self._wait()

    def _wait(self):
        if not os.read(self.reached, 1):
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            os.close(self.reached), os.close(self.order)


def assert_next_save_clears_up(folder):
    save(folder, "last", 0)
    assert load(folder) == "last"
    assert set(os.listdir(folder)) == {*USERS, "config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize(("old", "new"), [(0, 2), (2, 0), (2, 2), (None, 2)])
def test_a_kill_before_each_operation(old, new, tmp_path):
    """While the saver stands still, a copy of the folder is what a kill would leave."""
    folder, seen = start(tmp_path / "model", old), []
    saver, state = Stepped(save, folder, "new", new), None
    for number in itertools.takewhile(lambda _: saver.exit_code is None, itertools.count()):
        saver.step()
        if state == (state := {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}):
            continue
        left, later = (shutil.copytree(folder, tmp_path / f"{name}-{number}") for name in ("left", "later"))
        without_us = plain_load(left)
        seen.append(load(left))
        assert without_us in (None, seen[-1])
        assert_next_save_clears_up(left)
        write_model(later, "later", 0)
        assert load(later) == "later"
    assert saver.exit_code == 0
    assert [tag for tag, _ in itertools.groupby(seen)] == [None if old is None else "old", "new"]


@pytest.mark.parametrize("seed", range(24))
def test_savers_and_a_loader_interleave_with_kills_and_interrupts(seed, tmp_path):
    chance = random.Random(seed)
    folder, tags = start(tmp_path / "model", chance.choice([0, 2, 3])), ["a", "b", "c"]
    savers = [Stepped(save, folder, tag, chance.choice([0, 2, 3])) for tag in tags]
    everyone, risk = list(savers), chance.choice([0, 0.02, 0.05])
    while running := [each for each in everyone if each.exit_code is None]:
        chosen = chance.choice(running)
        for _ in range(chance.choice([1, 1, 4, 12])):
            if chosen.exit_code is None:
                is_moving = plain_load(folder) is None  # which also fails on a mixture
                fate = chance.random() / (3 if is_moving else 0.25)
                chosen.kill() if fate < risk / 2 else chosen.step(interrupt=fate < risk)
        if plain_load(folder) is None and len(everyone) < 5:
            everyone.append(Stepped(saving.recover, folder))
    assert 1 not in [each.exit_code for each in everyone], "one failed by itself"
    assert load(folder) in (tags if 0 in [each.exit_code for each in savers] else [*tags, "old"])
    assert_next_save_clears_up(folder)


def steps_of_release_0_2_0(folder, shards):
    """Its save, which stops after each step. It took any quantization's file to be stale."""
    work = folder / ".saving-0"
    (work / "new").mkdir(parents=True)
    write_model(work / "new", "new", shards)
    yield
    new = sorted(os.listdir(work / "new"), key=lambda name: name == "config.json")
    stale = {name for name in os.listdir(folder) if "safetensors" in name} - set(new)
    (work / "added.txt").write_text("\n".join(name for name in new if not (folder / name).exists()))
    (work / "linking").mkdir()
    for name in {*stale, *new}.intersection(os.listdir(folder)):
        os.link(folder / name, work / "linking" / name)
    yield
    yield (work / "linking").rename(work / "old")
    for name in sorted(stale):
        yield (folder / name).unlink()
    for name in new[:-1]:
        yield (work / "new" / name).replace(folder / name)


@pytest.mark.parametrize(("old", "new"), [(0, 2), (2, 0), (2, 2)])
@pytest.mark.parametrize("then", ["a load", "a load of a copy", "another model", "the same config", "a save"])
def test_what_a_killed_save_of_release_0_2_0_left(old, new, then, tmp_path):
    for count in itertools.count(1):
        folder = start(tmp_path / str(count), old)
        if len(list(itertools.islice(steps_of_release_0_2_0(folder, new), count))) < count:
            break
        if then == "a save":
            save(folder, "later", 2)
            assert load(folder) == "later" and not list(folder.glob(".saving*"))
        elif then.startswith("a load"):
            assert load(shutil.copytree(folder, tmp_path / f"copy-{count}") if "copy" in then else folder) == "old"
        else:
            time.sleep(0.02)  # a tick of the file system's clock
            write_model(folder, "old" if then == "the same config" else "later", 0)
            (folder / "model.safetensors").write_text("the later weights")
            saving.recover(folder)
            assert (folder / "model.safetensors").read_text() == "the later weights"
            save(folder, "last", 0)
            assert USERS["gptq_model-8bit-128g.safetensors"] in map(Path.read_text, folder.rglob("gptq_model*"))


@pytest.mark.parametrize("link", [".saving-0", ".saving-0/old", "sub", ".compat-patches-save-x/ready", None])
def test_a_downloaded_folders_leftovers_reach_nothing_outside(link, tmp_path):
    folder, outside = start(tmp_path / "model", 0), tmp_path / "outside"
    for place in (outside, outside / "old", outside / "new", folder / ".saving-0/old/sub", folder / ".saving-0/new"):
        place.mkdir(parents=True)
        (place / "mine.bin").write_text(str(place))
    for place in (outside, outside / "old", outside / "new", folder / ".saving-0/old", folder / ".saving-0/new"):
        shutil.copy2(folder / "config.json", place)
    for place in (outside, folder / ".saving-0"):
        (place / "added.txt").write_text(f"../outside/mine.bin\n{outside}/mine.bin\nsub/mine.bin\nnotes.txt")
    if link:
        shutil.rmtree(folder / link, ignore_errors=True)
        (folder / link).parent.mkdir(exist_ok=True)
        (folder / link).symlink_to(outside)
    if link and link.endswith("ready"):
        (folder / "config.json").write_text("A save into this folder has not finished. .compat-patches-save-x")
    before = {path: path.read_bytes() for path in outside.rglob("*") if path.is_file()}
    for action in (saving.recover, lambda folder: save(folder, "new", 0)):
        with contextlib.suppress(OSError):
            action(folder)
    assert {path: path.read_bytes() for path in outside.rglob("*") if path.is_file()} == before
    assert (folder / "notes.txt").exists()
