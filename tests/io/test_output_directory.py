"""Replacing a directory's results when the process is killed at any step."""

import itertools
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from mbgpu.io.output_directory import stage_results
from tests.io.killed_writer import RECORD, write_results

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses fork and SIGKILL")
OLD = {"both.csv": "old", "old-only.csv": "old", "summary.csv": "old"}
NEW = {"both.csv": "new", "new-only.csv": "new", "summary.csv": "new"}


@pytest.fixture(scope="module")
def write_until_killed():
    """Yield a function that writes NEW in a child process, and returns whether that was killed."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.io.killed_writer"],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def run_job(directory, kill_step, has_symlinks=True):
            job = {"directory": str(directory), "contents": NEW, "kill_step": kill_step}
            print(json.dumps(job | {"has_symlinks": has_symlinks}), file=process.stdin, flush=True)
            exit_code = int(process.stdout.readline())
            assert exit_code in (0, -signal.SIGKILL)
            return exit_code != 0

        yield run_job


def read_tables(directory):
    return {path.name: path.read_text() for path in directory.glob("*.csv") if path.exists()}


def assert_complete(directory):
    tables = read_tables(directory)
    assert tables in (OLD, NEW)
    assert json.loads((directory / "run.json").read_text())["files"] == sorted(
        [*tables, "run.json"]
    )


def recover_without_force(directory):
    with pytest.raises(ValueError, match="exists"):
        stage_results(directory, False, [], RECORD, NEW).__enter__()


@pytest.mark.parametrize("has_symlinks", [True, False])
def test_results_are_complete_after_kill_at_each_step(write_until_killed, has_symlinks, tmp_path):
    outcomes = []
    for step in itertools.count():
        directory = tmp_path / str(step)
        write_results(directory, OLD)
        (directory / "notes.txt").write_text("user")
        (directory / "both.csv").chmod(0o600)
        if not write_until_killed(directory, step, has_symlinks):
            break
        if has_symlinks:
            assert_complete(directory)
        visible_tables = read_tables(directory)
        assert len(set(visible_tables.values())) <= 1

        recover_without_force(directory)
        assert_complete(directory)
        tables = read_tables(directory)
        assert visible_tables.items() <= tables.items()
        assert {path.name for path in directory.iterdir()} == {*tables, "run.json", "notes.txt"}
        assert not any(path.is_symlink() for path in directory.iterdir())
        assert stat.S_IMODE((directory / "both.csv").stat().st_mode) == 0o600
        outcomes.append(tables["both.csv"])

        write_results(directory, NEW)
        assert read_tables(directory) == NEW
        assert (directory / "notes.txt").read_text() == "user"
    assert outcomes == sorted(outcomes, reverse=True)  # There is a single commit point.
    assert min(outcomes.count("old"), outcomes.count("new")) > 5


@pytest.mark.parametrize("has_symlinks", [True, False])
def test_repeated_kills_during_recovery_lose_nothing(write_until_killed, has_symlinks, tmp_path):
    for first_step in itertools.count(0, 3):
        directory = tmp_path / str(first_step)
        write_results(directory, OLD)
        if not write_until_killed(directory, first_step, has_symlinks):
            break
        for recovery_step in range(12):
            assert write_until_killed(directory, recovery_step, has_symlinks)
            if has_symlinks:
                assert_complete(directory)
        recover_without_force(directory)
        assert_complete(directory)
    assert first_step > 20


def test_first_results_are_absent_or_complete_after_kill(write_until_killed, tmp_path):
    for step in itertools.count():
        directory = tmp_path / str(step) / "results"
        if not write_until_killed(directory, step):
            break
        assert read_tables(directory) in ({}, NEW)
        write_results(directory, NEW)
        assert {path.name for path in directory.iterdir()} == {*NEW, "run.json"}
    assert step > 10


@pytest.mark.parametrize("has_symlinks", [True, False])
@pytest.mark.parametrize("in_place", [True, False])
def test_recovery_keeps_edit_made_after_kill(write_until_killed, has_symlinks, in_place, tmp_path):
    for step in itertools.count():
        directory = tmp_path / str(step)
        write_results(directory, OLD)
        if not write_until_killed(directory, step, has_symlinks):
            break
        if not in_place:
            (directory / "summary.csv").unlink(missing_ok=True)
        (directory / "summary.csv").write_text("edited")
        with pytest.raises(ValueError, match="has been changed"):
            write_results(directory, NEW)
        assert (directory / "summary.csv").read_text() == "edited"
    assert step > 20


def test_recovery_moves_no_file_from_outside_the_directory(tmp_path):
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents" / "notes.txt").write_text("user")
    (tmp_path / "results" / ".mbgpu-transaction").mkdir(parents=True)
    (tmp_path / "results" / ".mbgpu-transaction" / "current").symlink_to(tmp_path / "documents")
    with pytest.raises(ValueError, match="did not write"):
        write_results(tmp_path / "results", NEW)
    assert (tmp_path / "documents" / "notes.txt").read_text() == "user"


def kill_after_first_link(write_until_killed, parent_directory):
    """Return an output directory in which a killed run left `both.csv` as a symbolic link."""
    for step in itertools.count():
        directory = parent_directory / str(step)
        write_results(directory, OLD)
        assert write_until_killed(directory, step)
        if (directory / "both.csv").is_symlink():
            return directory


def test_links_after_kill_are_readable_as_umask_allows(write_until_killed, tmp_path):
    directory = kill_after_first_link(write_until_killed, tmp_path)
    assert (directory / ".mbgpu-transaction").stat().st_mode == directory.stat().st_mode


def test_inaccessible_transaction_is_left_unchanged(write_until_killed, tmp_path, monkeypatch):
    directory = kill_after_first_link(write_until_killed, tmp_path)
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != ".mbgpu-transaction")
    with pytest.raises(PermissionError, match="another user's killed run"):
        write_results(directory, NEW)
    assert (directory / "both.csv").is_symlink()
    assert read_tables(directory) == OLD
