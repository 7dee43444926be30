"""A pytest plugin that writes each test's result immediately, so that a crash loses no other.

Processes with the same `--claims` directory share the tests: each runs those that no other has
started. A claim holds the test's name until its result is written.
"""

import faulthandler
import hashlib
import json
import re
import sys
from contextlib import suppress
from pathlib import Path

# After these, CUDA fails every later call of the process.
_FATAL_CUDA_ERROR = re.compile(
    "illegal (memory|address|instruction)|device-side assert|launch fail", re.I
)


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, help="append one line of JSON for each test")
    parser.addoption("--part", help="the label of those lines")
    parser.addoption("--claims", type=Path)
    parser.addoption(
        "--test-timeout", type=float, help="end the process if a test exceeds these seconds"
    )


def pytest_configure(config):
    config.pluginmanager.register(_Journal(config.option))


def append_record(path, row):
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


class _Journal:
    def __init__(self, options):
        self.options = options
        self.reports = []

    def _claim_test(self, name):
        path = self.options.claims / hashlib.sha256(name.encode()).hexdigest()
        with suppress(FileExistsError), path.open("x") as file:
            file.write(name)
            return path

    def _write_result(self, claim, reports):
        worst_report = min(reports, key=lambda report: (not report.failed, not report.skipped))
        row = {
            "part": self.options.part,
            "test": worst_report.nodeid,
            "outcome": worst_report.outcome,
        }
        row["seconds"] = round(sum(getattr(report, "duration", 0) for report in reports), 2)
        if not worst_report.passed:
            row["message"] = (
                worst_report.longrepr[2]
                if worst_report.skipped
                else worst_report.longreprtext[-3000:]
            )
        append_record(self.options.journal, row | dict(getattr(reports[-1], "user_properties", ())))
        claim.write_text("")
        return row

    def pytest_collectreport(self, report):
        if not report.passed and (claim := self._claim_test(report.nodeid)):
            self._write_result(claim, [report])

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtestloop(self, session):
        test_list_path = self.options.claims.with_suffix(".tests")
        test_list_path.write_text("\n".join(item.nodeid for item in session.items))
        for item in session.items:
            if claim := self._claim_test(item.nodeid):
                self.reports.clear()
                faulthandler.dump_traceback_later(
                    self.options.test_timeout, exit=True, file=sys.__stderr__
                )
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
                faulthandler.cancel_dump_traceback_later()
                if _FATAL_CUDA_ERROR.search(
                    self._write_result(claim, self.reports).get("message", "")
                ):
                    break
        return True
