"""Whoever holds a file sees the new data, and a failure leaves the old data whole."""

import errno
import os
import subprocess
import sys
import tempfile

import pytest
import torch

from subclass_lab import reducers
from subclass_lab.user_files import atomic

OLD, NEW = {"w": torch.zeros(3000)}, {"w": torch.ones(9000)}
FORMATS = {
    "torch": (reducers.save, reducers.load),
    "safetensors": (reducers.save_safetensors, reducers.load_safetensors),
}


class Checkpoint:
    def __init__(self, path, save, load):
        self.path, self.save, self.load = path, save, load
        save(OLD, path)

    def holds(self, wanted, path=None):
        return self.load(path or self.path)["w"].equal(wanted["w"])


@pytest.fixture(params=FORMATS)
def file(request, tmp_path):
    return Checkpoint(tmp_path / "model", *FORMATS[request.param])


@pytest.fixture
def linked(file):
    os.link(file.path, file.path.with_name("latest"))
    return file


def test_a_hard_link_sees_it_grow_and_shrink(linked):
    for content in (NEW, OLD):
        linked.save(content, linked.path)
        assert linked.holds(content, linked.path.with_name("latest"))
    assert sorted(os.listdir(linked.path.parent)) == ["latest", "model"]


def test_an_open_handle(file):
    with file.path.open("rb") as handle:
        file.save(NEW, file.path)
        assert handle.read() == file.path.read_bytes()
    assert file.holds(NEW)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the handles of others")
def test_a_handle_in_another_process(file):
    with file.path.open("rb") as handle:
        holder = subprocess.Popen(["sleep", "60"], stdin=handle)
    try:
        file.save(NEW, file.path)
        assert file.holds(NEW, f"/proc/{holder.pid}/fd/0")
    finally:
        holder.kill()
        holder.wait()


def test_a_descriptor_of_a_file_with_no_name(file):
    with tempfile.TemporaryFile(dir=file.path.parent) as nameless:
        file.save(NEW, path := f"/dev/fd/{nameless.fileno()}")
        assert file.holds(NEW, path)
    assert os.listdir(file.path.parent) == ["model"]


def test_what_was_loaded_from_it_stays(file):
    loaded = file.load(file.path, **{"mmap": True} if file.load is reducers.load else {})
    file.save(NEW, file.path)
    assert loaded["w"].equal(OLD["w"])


def test_its_owner_and_mode_stay(file):
    (file.path.parent / "usual").touch()
    assert file.path.stat().st_mode == (file.path.parent / "usual").stat().st_mode
    owner = (4321, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(file.path, *owner)
    file.path.chmod(0o640)
    file.save(NEW, file.path)
    status = file.path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (*owner, 0o640)


def refuse(*args):
    raise OSError(errno.EBUSY, "busy")


def test_a_file_that_cannot_be_renamed_over(file, monkeypatch):
    monkeypatch.setattr(os, "replace", refuse)
    file.save(NEW, file.path)
    assert file.holds(NEW)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing", range(3))
def test_a_failure_in_a_read_only_directory_leaves_it_whole(file, monkeypatch, failing, error):
    transfer, calls, before = atomic._transfer, [], file.path.read_bytes()

    def halfway(source, destination, start, end):
        calls.append(start)
        if len(calls) == failing + 1:
            transfer(source, destination, start, (start + end) // 2)
            raise error
        transfer(source, destination, start, end)

    monkeypatch.setattr(os, "access", lambda path, mode: path != file.path.parent)
    monkeypatch.setattr(atomic, "_transfer", halfway)
    with pytest.raises(type(error)):
        file.save(NEW, file.path)
    assert file.path.read_bytes() == before


def test_a_full_disk_leaves_it_whole(linked):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError)):
            linked.save(NEW, linked.path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert linked.holds(OLD)
    assert len(os.listdir(linked.path.parent)) == 2


def test_an_ordinary_path_is_never_written_to_so_that_a_kill_cannot_harm_it(file, monkeypatch):
    monkeypatch.setattr(atomic, "_copy_over", refuse)
    file.save(NEW, file.path)
    assert file.holds(NEW)


def test_a_device_stays_a_device(file):
    pipe = file.path.with_name("pipe")
    os.mkfifo(pipe)
    with file.path.open("wb") as output, subprocess.Popen(["cat", pipe], stdout=output):
        file.save(NEW, pipe)
    assert (pipe.is_fifo(), file.holds(NEW)) == (True, True)
