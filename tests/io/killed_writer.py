"""Writes results, and sends SIGKILL to its own process before a chosen file system operation.

`python -m tests.io.killed_writer` reads one JSON job per line, forks a child for it, and prints the
child's exit code. Forking saves an interpreter start per step, and is unsafe within pytest.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from mbgpu.io.output_directory import stage_results

RECORD = {"settings": {"out": "results"}, "versions": {"mbgpu": "0"}}
AUDIT_EVENTS = {"open", "os.mkdir", "os.rename", "os.symlink", "os.remove", "os.rmdir", "os.chmod"}


def write_results(directory, contents):
    with stage_results(directory, True, [], RECORD, contents) as staging_directory:
        for name, text in contents.items():
            (staging_directory / name).write_text(text)


def run_job(directory, contents, kill_step, has_symlinks):
    steps = itertools.count()

    def audit_operation(event, arguments):
        if event == "os.symlink" and not has_symlinks:
            raise PermissionError
        if event in AUDIT_EVENTS and next(steps) == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_operation)
    write_results(Path(directory), contents)


if __name__ == "__main__":
    import filelock

    assert filelock.FileLock  # Imported before the fork, so that no step is spent on it.
    for line in sys.stdin:
        if (child_pid := os.fork()) == 0:
            run_job(**json.loads(line))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)
