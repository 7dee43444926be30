"""A command's output directory: its manifest, and the atomic replacement of its results."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mbgpu._files import copy_permissions, lock_directory

_MANIFEST_NAME = "run.json"


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_manifest(manifest: dict[str, Any]) -> str:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _write_manifest(directory: Path, record: dict[str, Any]) -> list[str]:
    """Write `record` with the digests of the files in `directory`, and return all file names."""
    digests = {path.name: _hash_file(path) for path in sorted(directory.iterdir())}
    names = sorted([*digests, _MANIFEST_NAME])
    manifest = record | {"files": names, "sha256": digests}
    manifest["checksum"] = _hash_manifest(manifest)
    (directory / _MANIFEST_NAME).write_text(json.dumps(manifest, indent=1))
    return names


def _read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest in `directory`, or an empty dict if mbgpu wrote none there."""
    try:
        manifest = json.loads((directory / _MANIFEST_NAME).read_bytes())
        if "mbgpu" in manifest["versions"] and "out" in manifest["settings"]:
            return manifest
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return {}


def _find_unchanged_files(directory: Path, manifest: dict[str, Any]) -> set[str]:
    """Return the names of the regular files that match their digests in `manifest`."""
    digests = manifest.get("sha256")
    if not isinstance(digests, dict):
        return set()
    paths = [path for path in directory.iterdir() if path.is_file() and not path.is_symlink()]
    names = {
        path.name
        for path in paths
        if path.name in digests and digests[path.name] == _hash_file(path)
    }
    if directory / _MANIFEST_NAME in paths and manifest.get("checksum") in (
        None,
        _hash_manifest(manifest),
    ):
        names.add(_MANIFEST_NAME)
    return names


def _check_replaceable(
    directory: Path, new_names: Iterable[str], force: bool, inputs: Sequence[Path]
) -> set[str]:
    """Raise unless `new_names` may be written. Return the names of the results to remove."""
    manifest = _read_manifest(directory)
    old_names = _find_unchanged_files(directory, manifest)
    paths = [directory / name for name in sorted({*old_names, *new_names})]
    existing_paths = list(filter(os.path.lexists, paths))
    for path in existing_paths:
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input, and would be replaced. Choose another --out.")
        if manifest and "sha256" not in manifest:
            raise ValueError(
                f"{directory / _MANIFEST_NAME} has no SHA-256 digests, so the results that it "
                "lists cannot be shown to be unchanged. Not even --force replaces them: move or "
                f"delete them and {_MANIFEST_NAME}, or choose another --out."
            )
        if path.name not in old_names:
            raise ValueError(
                f"{path} exists, and mbgpu did not write it or it has been changed since. Not even "
                "--force replaces it: move it away, or choose another --out."
            )
    if existing_paths and not force:
        raise ValueError(
            f"{existing_paths[0]} exists. Pass --force to replace earlier results, or use another "
            "--out."
        )
    return old_names


@contextmanager
def stage_results(
    output_directory: Path,
    force: bool,
    inputs: Sequence[Path],
    record: dict[str, Any],
    expected_names: Iterable[str],
) -> Iterator[Path]:
    """Lock `output_directory`, and yield a directory whose files replace its results on success.

    `record` goes into the manifest. A conflict with one of `expected_names` is raised on entry, and
    a conflict with any other staged file on exit.
    """
    directory = output_directory.resolve()
    transaction = _Transaction(directory)
    with lock_directory(directory, ".mbgpu.lock"), transaction.stage_files() as staging_directory:
        _check_replaceable(directory, [_MANIFEST_NAME, *expected_names], force, inputs)
        yield staging_directory
        new_names = _write_manifest(staging_directory, record)
        transaction.commit_files(_check_replaceable(directory, new_names, force, inputs))


class _Transaction:
    """The replacement of several files in `directory`, which survives a killed process.

    `directory` must be a resolved path that the caller has locked. It may hold other files, or be
    the working directory, so it cannot be renamed itself. Instead, the transaction has a hidden
    directory within it:

    1. The new files are written to `new`.
    2. Each old file is copied to `old`, and replaced by a symbolic link through `current`, which is
       a link to `old`. Files that are only in `new` get such a link too.
    3. One rename points `current` to `new`. This is the commit.
    4. Each link is replaced by the file that it points to.

    So the directory shows all old files or all new files at every step, and recovery is step 4.
    Where symbolic links are unavailable, step 2 moves the old files and step 3 renames `new` to
    `current`. The directory may then lack files until recovery, but it never mixes old and new.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._root = directory / ".mbgpu-transaction"
        self._old = self._root / "old"
        self._new = self._root / "new"
        self._current = self._root / "current"

    def _get_link_target(self, name: str) -> Path:
        return self._current.relative_to(self._directory) / name

    def _is_transaction_link(self, path: Path) -> bool:
        return path.is_symlink() and path.readlink() == self._get_link_target(path.name)

    def _replace_with_link(self, path: Path, target: Path) -> None:
        temporary_link = self._root / "link"
        temporary_link.symlink_to(target)
        os.replace(temporary_link, path)

    def _link_current_to_old(self) -> bool:
        """Return False on Windows, which cannot replace a directory link, and on FAT or SMB."""
        if os.name == "nt":
            return False
        try:
            self._current.symlink_to(self._old.name)
        except OSError:
            return False
        return True

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Recover from a killed run, then yield the directory for the new files."""
        self._finalize_files()
        try:
            self._root.mkdir(mode=0o700)  # Until the staged files have their final permissions.
            self._old.mkdir()
            self._new.mkdir()
            yield self._new
            self._finalize_files()
        except BaseException:
            self._finalize_files()
            raise

    def commit_files(self, old_names: Collection[str]) -> None:
        """Remove the files `old_names` and add the staged ones, which inherit their permissions."""
        new_names = {path.name for path in self._new.iterdir()}
        for name in new_names.intersection(old_names):
            copy_permissions(self._directory / name, self._new / name)
        if not self._link_current_to_old():
            for name in sorted(old_names):
                os.replace(self._directory / name, self._old / name)
            os.replace(self._new, self._current)
            return
        for name in old_names:
            shutil.copy2(self._directory / name, self._old / name)
            copy_permissions(self._directory / name, self._old / name)
        shutil.copymode(self._new, self._root)  # Other users read the results through the links.
        for name in sorted(new_names.union(old_names)):
            self._replace_with_link(self._directory / name, self._get_link_target(name))
        self._replace_with_link(self._current, Path(self._new.name))

    def _finalize_files(self) -> None:
        """Complete a committed transaction or roll back any other. It is safe to repeat."""
        if not os.path.lexists(self._root):
            return
        # `exists` and `glob` hide a PermissionError, so the links below would seem to be dangling.
        if not os.access(self._root, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(
                f"{self._root} is left from another user's killed run, and may hold results. That "
                "user's next run with this --out recovers them. Until then, choose another --out."
            )
        source = (self._current if self._current.exists() else self._old).resolve()
        if source.parent != self._root:
            raise ValueError(f"{self._root} links to {source}, so mbgpu did not write it.")
        for path in sorted(source.glob("*")):
            target = self._directory / path.name
            if not os.path.lexists(target) or self._is_transaction_link(target):
                os.replace(path, target)
        for path in filter(self._is_transaction_link, list(self._directory.iterdir())):
            path.unlink()
        if self._old.exists():  # First, because `old` without `current` means a rollback.
            shutil.rmtree(self._old)
        shutil.rmtree(self._root)
