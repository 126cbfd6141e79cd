import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import fedquantile as fq
from fedquantile.files import all_or_nothing, aside, read_bytes, write_atomic


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch, fault):
    path = tmp_path / "out.json"
    path.write_bytes(b"old")

    def fail(_):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((KeyboardInterrupt, fq.InputError)):
        write_atomic(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_replacing_a_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "out.json"
    path.touch(mode=0o600)
    write_atomic(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_errors_name_the_file(tmp_path):
    with pytest.raises(fq.InputError, match="nowhere"):
        write_atomic(tmp_path / "nowhere" / "x", b"")
    (tmp_path / "big").write_bytes(b"12345")
    with pytest.raises(fq.InputError, match="big is over the limit of 4 bytes"):
        read_bytes(tmp_path / "big", 4)


def test_what_a_killed_process_left_is_removed_by_the_next_write(tmp_path):
    script = "import os, sys; from fedquantile import files; os.fsync = lambda _: os._exit(1); "
    script += "files.write_atomic(sys.argv[1], b'rows of patients')"
    subprocess.run([sys.executable, "-c", script, tmp_path / "rows.csv"], check=False)
    assert b"rows of patients" in [path.read_bytes() for path in tmp_path.iterdir()]
    (tmp_path / ".partial-ab_12xyz").mkdir()
    (tmp_path / ".partial-ab_12xyz" / "holdout.csv").touch()
    (tmp_path / ".notes.partial").touch()
    write_atomic(tmp_path / "other.csv", b"")
    assert {path.name for path in tmp_path.iterdir()} == {".notes.partial", "other.csv"}


def test_what_is_still_being_written_is_left_alone(tmp_path):
    with aside(tmp_path) as folder:
        folder.mkdir()
        write_atomic(tmp_path / "other.csv", b"")
        assert folder.is_dir()
    assert [path.name for path in tmp_path.iterdir()] == ["other.csv"]


@pytest.mark.parametrize("fault", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_folder_without_locks_can_be_written_to(tmp_path, monkeypatch, fault):
    def fail(*_):
        raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail)
    with aside(tmp_path) as folder:
        folder.mkdir()
        write_atomic(tmp_path / "out.csv", b"new")
        assert folder.is_dir()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out.csv": b"new"}


def test_files_are_put_back_with_their_rights(tmp_path):
    changed, removed, added = paths = [tmp_path / name for name in "abc"]
    write_atomic(changed, b"a")
    write_atomic(removed, b"b", private=True)
    before = {path: (path.read_bytes(), path.stat().st_mode) for path in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt), all_or_nothing(paths):
        write_atomic(changed, b"new")
        write_atomic(added, b"new")
        removed.unlink()
        raise KeyboardInterrupt
    assert {path: (path.read_bytes(), path.stat().st_mode) for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("earlier", [False, True])
def test_a_predictor_writes_both_files_or_neither(tmp_path, monkeypatch, earlier):
    def fitted(seed):
        X = np.random.default_rng(seed).normal(size=(60, 2))
        return fq.PersonalizedConformalRegressor().fit_conformalize(X[:, :1], X.sum(axis=1))

    def full_after_one_file(_):
        if next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")

    if earlier:
        fitted(0).save(tmp_path / "p.json")
    before, calls = {path: path.read_bytes() for path in tmp_path.iterdir()}, iter(range(9))
    monkeypatch.setattr(os, "fsync", full_after_one_file)
    with pytest.raises(fq.InputError, match="private-rows: No space"):
        fitted(1).save(tmp_path / "p.json")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
