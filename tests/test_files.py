"""Permissions and symbolic links of replaced files, and the directory lock."""

import os
import stat

import pytest

import mbgpu
from mbgpu._files import lock_directory

requires_posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions and links")
requires_root = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="changes a file's owner"
)


@pytest.fixture
def model(rng):
    return mbgpu.SCA(1).fit([rng.normal(size=(9, 3))])


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.npz"
    path.write_text("old")
    return path


@requires_posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_save_keeps_mode_and_updates_modification_time(model, path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    mbgpu.save(model, path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.stat().st_mtime > 0
    assert mbgpu.load(path).n_components_ == 1
    assert list(path.parent.iterdir()) == [path]


@requires_posix
def test_save_follows_symbolic_link(model, path):
    path.chmod(0o600)
    link = path.with_name("latest.npz")
    link.symlink_to(path.name)
    mbgpu.save(model, link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert mbgpu.load(path).n_components_ == 1


@requires_root
def test_save_keeps_owner_and_group(model, path):
    os.chown(path, 1234, 5678)
    mbgpu.save(model, path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@requires_root
def test_save_grants_nothing_to_another_group(model, path, monkeypatch):
    def deny_chown(*_, **__):
        raise PermissionError

    os.chown(path, -1, 5678)
    path.chmod(0o640)
    monkeypatch.setattr("shutil.chown", deny_chown)
    mbgpu.save(model, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@requires_posix
def test_save_raises_for_special_file(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        mbgpu.save(model, tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_lock_is_exclusive_and_leaves_no_files(tmp_path):
    directory = tmp_path / "new" / "results"
    with lock_directory(directory, ".lock"):
        for _ in range(2):  # A rejected run must not release the lock.
            with pytest.raises(ValueError, match="Another mbgpu run"):
                lock_directory(directory, ".lock").__enter__()
    assert list(tmp_path.iterdir()) == []


def test_missing_parent_directory_error_names_the_requested_path(model, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.npz: directory .*absent does not exist"):
        mbgpu.save(model, tmp_path / "absent" / "model.npz")
