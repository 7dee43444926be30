"""Atomic replacement of a file, and exclusive access to an output directory."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the mode, ACL, owner and group of `source`, as far as the process may.

    If the group cannot be set, `target` grants nothing to the group that it has instead.
    """
    expected = source.stat()
    actual = target.stat()
    shutil.copystat(source, target)
    os.utime(target, ns=(actual.st_atime_ns, actual.st_mtime_ns))
    if actual.st_gid != expected.st_gid:
        try:
            shutil.chown(target, group=expected.st_gid)
        except OSError:
            target.chmod(stat.S_IMODE(expected.st_mode) & ~stat.S_IRWXG)
    if actual.st_uid != expected.st_uid:
        with suppress(OSError):  # Only a privileged process can change the owner.
            shutil.chown(target, user=expected.st_uid)


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file atomically replaces `path` if no exception is raised.

    A symbolic link at `path` is followed, and an existing file keeps its permissions.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} exists and is not a regular file, so it cannot be replaced.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: directory {target.parent} does not exist.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".mbgpu-") as temporary_directory:
        temporary_path = Path(temporary_directory) / target.name
        yield temporary_path
        if target.exists():
            copy_permissions(target, temporary_path)
        os.replace(temporary_path, target)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def lock_directory(directory: Path, lock_name: str) -> Iterator[None]:
    """Create `directory` and hold the lock file `lock_name` in it, or raise if another run does.

    The operating system releases the lock when the process ends. Directories that this call
    created are removed again if they are left empty.
    """
    from filelock import FileLock, Timeout

    lock_path = directory / lock_name
    missing_directories = takewhile(lambda path: not path.exists(), [directory, *directory.parents])
    with ExitStack() as stack:
        for missing_directory in reversed(list(missing_directories)):
            stack.callback(_remove_if_empty, missing_directory)
        directory.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(lock_path, blocking=False))
        except Timeout:
            raise ValueError(
                f"Another mbgpu run is writing to {directory}. Wait until it ends, or choose "
                "another --out."
            ) from None
        try:
            yield
        finally:
            # On POSIX, unlinking is free of races only while the lock is held. Windows refuses
            # to unlink an open file; there, filelock removes it on release.
            with suppress(OSError):
                lock_path.unlink()
