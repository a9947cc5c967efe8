"""Whatever happens to a save, the earlier checkpoint or the new one is whole."""

import errno
import itertools
import os
import resource
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import outgrow as og
from outgrow import system
from outgrow.checkpoint import context
from outgrow.engine import engine_of
from outgrow.errors import DiskError, InputError
from outgrow.formats import checkpoint_writer, files, is_checkpoint, read_extra, remove_checkpoint, staging, verify
from tests.checkpoint.runs import assert_names_all_bytes, assert_same, start, train, weights

CHANGES = ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync", "pwrite", "link")


def killed_at(count, action):
    """Whether `action`, in a process of its own, came to its `count`-th change of the file system and was killed."""
    if not (pid := os.fork()):
        try:
            calls = itertools.count()

            def deadly(call):
                return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else call(*a, **k)

            for name in CHANGES:
                setattr(os, name, deadly(getattr(os, name)))
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def tree(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("over_the_same_path", [False, True])
def test_a_kill_at_any_point_leaves_the_earlier_or_the_new_one(ckpt, over_the_same_path):
    old, new, probe = (nn.Linear(8, 8) for _ in range(3))
    og.save(ckpt, old, None, "old")
    seen = []
    for count in itertools.count():
        if not over_the_same_path:
            remove_checkpoint(ckpt)
        if not killed_at(count, lambda: og.save(ckpt, new, None, "new")):
            break
        seen.append(og.load(ckpt, probe, None) if ckpt.exists() else None)
        if seen[-1]:
            assert_same(probe.state_dict(), {"old": old, "new": new}[seen[-1]].state_dict())
        og.save(ckpt, old, None, "old")
        assert os.listdir(ckpt.parent) == ["ckpt"] and len(os.listdir(ckpt)) == 2
    assert [key for key, _ in itertools.groupby(seen)] == ["old" if over_the_same_path else None, "new"]


@pytest.mark.parametrize("over_the_same_path", [False, True])
def test_each_thing_is_on_the_disk_before_the_next_relies_on_it(ckpt, monkeypatch, over_the_same_path):
    def logged(name, describe):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, **k: (log.append(describe(*a)), call(*a, **k))[1])

    model, log = nn.Linear(2, 2), []
    over_the_same_path and og.save(ckpt, model, None)
    logged("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    logged("unlink", lambda path: Path(path).suffix)
    for name in ("rename", "replace"):
        logged(name, lambda _, target: Path(target))
    og.save(ckpt, model, None)
    switch = log.index(ckpt / "manifest.json" if over_the_same_path else ckpt)
    assert {path.stat().st_ino for path in (ckpt, *ckpt.iterdir())} <= set(log[:switch])
    assert log[switch + 1] == (ckpt if over_the_same_path else ckpt.parent).stat().st_ino
    assert ".safetensors" not in log[:switch]
    assert over_the_same_path or ckpt.parent.parent.stat().st_ino in log


def test_a_folder_that_is_not_a_checkpoint_is_left_alone(ckpt):
    model = nn.Linear(2, 2)
    ckpt.mkdir(parents=True)
    (ckpt / "manifest.json").write_text('{"name": "my app"}')
    for call in (lambda: og.save(ckpt, model, None), lambda: remove_checkpoint(ckpt)):
        with pytest.raises(InputError, match="not a checkpoint"):
            call()
    with pytest.raises(InputError, match="is a file"):
        og.save(ckpt / "manifest.json", model, None)
    assert tree(ckpt.parent) == {Path("ckpt/manifest.json"): b'{"name": "my app"}'}

    (ckpt / "manifest.json").unlink()
    og.save(ckpt, model, None)
    (ckpt / "notes.safetensors").write_text("mine")
    (latest := ckpt.with_name("latest")).symlink_to(ckpt)
    og.save(latest, model, None, 2)
    assert read_extra(ckpt) == 2 and latest.is_symlink() and (ckpt / "notes.safetensors").read_text() == "mine"


def test_a_living_save_is_not_swept(ckpt):
    stage = staging.Stage(ckpt.parent)
    og.save(ckpt, nn.Linear(2, 2), None)
    assert stage.root.exists()
    stage._lock.close()  # as when its process dies, and another gets its id
    og.save(ckpt, nn.Linear(2, 2), None)
    assert not stage.root.exists()


def test_a_child_that_is_forked_during_a_save_does_not_hold_up_the_next(ckpt, monkeypatch):
    def shared_as_by_a_fork(descriptor, **options):
        copies.append(os.dup(descriptor))
        return files.lock(descriptor, **options)

    og.save(ckpt, model := nn.Linear(2, 2), None)
    copies = [os.open(ckpt, os.O_RDONLY)]
    monkeypatch.setattr(checkpoint_writer, "lock", shared_as_by_a_fork)
    og.save(ckpt, model, None)
    assert len(copies) == 2 and files.lock(copies[0])
    for descriptor in copies:
        os.close(descriptor)


def test_a_network_file_system_is_made_to_look_again(tmp_path, monkeypatch):
    opened, scandir, exists = [], os.scandir, os.path.exists
    (made := tmp_path / "run" / "checkpoints").mkdir(parents=True)
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(path) or scandir(path))
    monkeypatch.setattr(os.path, "exists", lambda path: tmp_path in opened and exists(path))
    assert files.has_appeared(made) and not files.has_appeared(made / "other")


@pytest.mark.parametrize("call", ["save", "export"])
def test_a_full_disk_is_named_and_costs_nothing(ckpt, call):
    model, optimizer = start(build=lambda: nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50)))
    write = (lambda: og.save(ckpt, model, optimizer)) if call == "save" else (lambda: og.export(model, ckpt))
    write()
    before, limits = tree(ckpt.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(model, optimizer, range(1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(DiskError, match=rf"[\d,]+ bytes to {ckpt}: File too large") as caught:
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tree(ckpt.parent) == before
    write()
    assert_names_all_bytes(str(caught.value), ckpt)


def test_a_failed_switch_leaves_the_earlier_one(ckpt, monkeypatch):
    def failing(source, target, replace=os.replace):
        if Path(target).name == "manifest.json":
            raise OSError(errno.EIO, "Input/output error")
        replace(source, target)

    og.save(ckpt, model := nn.Linear(2, 2), None)
    before = tree(ckpt.parent)
    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(DiskError, match="Input/output error"):
        og.save(ckpt, model, None)
    assert tree(ckpt.parent) == before


@pytest.fixture
def held_disk(monkeypatch):
    """No write is made until this is set."""
    release, write = threading.Event(), files.PagedFile.write
    monkeypatch.setattr(files.PagedFile, "write", lambda *args: release.wait(60) and write(*args))
    yield release
    release.set()


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "host_cache": "1GiB"}])
def test_a_background_save_holds_the_state_at_the_call(ckpt, held_disk, options):
    train(*(pair := start(**options)), range(2))
    saving = og.save(ckpt, *pair, extra := {"seen": [torch.zeros(2)]}, wait=False)
    extra["seen"].append(extra["seen"][0].add_(1))
    want = train(*pair, range(2, 4)), weights(pair[0])
    assert not saving.done() and not saving.cancel() and not ckpt.exists()
    held_disk.set()
    assert_same(og.load(ckpt, *(pair := start(seed=1, **options))), {"seen": [torch.zeros(2)]})
    assert_same((train(*pair, range(2, 4)), weights(pair[0])), want)


def test_a_background_save_holds_no_more_than_it_may(ckpt, monkeypatch):
    def counted(self, nbytes):
        borrowed.append(nbytes)
        return borrow(self, nbytes)

    borrowed, borrow = [], context.BufferMemory.borrow
    monkeypatch.setattr(context.BufferMemory, "borrow", counted)
    monkeypatch.setattr("outgrow.checkpoint.saving.SPOOL_BYTES", 16384)
    train(*(pair := start(host_cache=0)), range(2))
    want = weights(pair[0])
    saving = og.save(ckpt, *pair, wait=False)
    train(*pair, range(1))
    saving.result()
    assert sum(borrowed) <= 2 * 16384 and engine_of(pair[0]).store.usage(None, "other") == 0
    og.load(ckpt, *pair)
    assert_same(weights(pair[0]), want)


def test_a_background_failure_is_raised_once_even_if_nobody_asks(ckpt, monkeypatch, caplog):
    def failing(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = nn.Linear(2, 2)
    with monkeypatch.context() as patch:
        patch.setattr(files.PagedFile, "seal", failing)
        assert isinstance(og.save(ckpt, model, None, wait=False).exception(), DiskError)
        og.save(ckpt, model, None, wait=False)
        with pytest.raises(DiskError, match="No space"):
            og.load(ckpt, model, None)
    assert caplog.text.count("No space") == 2 and not os.listdir(ckpt.parent)
    og.save(ckpt, model, None)
    assert is_checkpoint(ckpt)


def test_frozen_weights_are_written_twice_and_then_only_when_they_change(ckpt):
    def save(name):
        og.save(ckpt.with_name(name), model, optimizer)
        verify(ckpt.with_name(name))
        return frozen(name).stat().st_ino

    def frozen(name):
        return next(ckpt.with_name(name).glob("*-frozen.safetensors"))

    model, optimizer = start(host_cache=0)
    a, b, c, d, again = map(save, "abcdd")
    assert a == c != b == d == again
    frozen("c").write_bytes(bytes(frozen("c").stat().st_size))
    os.utime(frozen("c"), (1, 1))  # clocks tick slowly
    assert save("e") not in (a, b)
    model.frozen.bias.data[3] += 1
    assert save("f") not in (a, b)
    for name in "abcde":
        remove_checkpoint(ckpt.with_name(name))
    og.load(ckpt.with_name("f"), resumed := start(seed=1)[0], None)
    assert_same(weights(resumed), weights(model))


@pytest.mark.parametrize("lacking", ["linux", "direct transfers"])
def test_the_portable_paths_resume_too(ckpt, monkeypatch, lacking):
    def refusing(self, *args, move):
        if self.direct:
            raise OSError(errno.EINVAL, "Invalid argument")
        return move(self, *args)

    monkeypatch.setattr(system.files, "_MOST_DIRTY_BYTES", 20_000)
    if lacking == "linux":
        monkeypatch.setattr(system.platforms, "LINUX", False)
    else:
        for name in ("read", "write"):
            move = getattr(files.PagedFile, name)
            monkeypatch.setattr(files.PagedFile, name, lambda *args, move=move: refusing(*args, move=move))
    og.save(ckpt, *(first := start(prepare=False)))
    og.load(ckpt, *(second := start(seed=1, prepare=False)))
    assert_same(weights(second[0]), weights(first[0]))
