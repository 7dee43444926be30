"""Setup, output and cleanup that the file-based commands share."""

import _thread
import importlib
import platform
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import click
import pandas as pd

from mbgpu._backends import memory_budget
from mbgpu._types import DataWarning
from mbgpu.cli import cluster
from mbgpu.cli.conclusions import Conclusion
from mbgpu.cli.inputs import Inputs
from mbgpu.cli.options import select_device
from mbgpu.cli.report import FigureSpec, TitledTable, write_report
from mbgpu.io.output_directory import stage_results
from mbgpu.io.results import build_file_names, write_table

REPORT_FILE_NAME = "report.html"
# The estimators' notes name Python parameters; the commands show the matching option.
_NOTE_REPLACEMENTS = {
    "mask_var=None": "--all-features",
    "Set n_components": "Set --components",
}
_TERMINATION_SIGNALS = [
    member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
_INTERRUPT_RETRY_SECONDS = 0.5


@dataclass
class Run:
    """One invocation of a command. Its results are written to `staging_directory`."""

    options: dict[str, Any]
    staging_directory: Path
    backend: str
    device: str
    notes: list[str] = field(default_factory=list)

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.options, self.add_notes)

    def get_specified_options(self, *names: str) -> dict[str, Any]:
        """Return the options among `names` that the command has and that are not None."""
        return {name: self.options[name] for name in names if self.options.get(name) is not None}

    def add_notes(self, *notes: str) -> None:
        """Print each new note, and store it for the report."""
        for note in notes:
            for parameter, option in _NOTE_REPLACEMENTS.items():
                note = note.replace(parameter, option)
            if note not in self.notes:
                self.notes.append(note)
                click.echo(note)

    def write_table(
        self, table: pd.DataFrame, file_name: str, index_name: str, *block_names: str
    ) -> None:
        """Write `table`, and for samples or features also a copy with their annotations.

        The annotations come from the blocks in `block_names`, or from all blocks if it is empty.
        """
        write_table(table, self.staging_directory / file_name, index_name)
        if index_name in ("sample", "feature"):
            annotations = self.inputs.get_annotations(f"{index_name}s", table.index, *block_names)
            if not annotations.empty:
                path = self.staging_directory / f"annotated-{file_name}"
                write_table(pd.concat([annotations, table], axis=1), path, index_name)

    def write_block_tables(self, prefix: str, tables: dict[Any, Any], index_name: str) -> None:
        """Write each of `tables` as PREFIX-KEY.csv, with the annotations of block KEY, if any."""
        for file_name, key in zip(build_file_names(prefix, list(tables)), tables, strict=True):
            block_names = [key] if key in self.inputs.blocks else []
            self.write_table(tables[key], file_name, index_name, *block_names)

    def write_report(
        self,
        title: str,
        subtitle: str,
        tables: list[TitledTable],
        figures: list[FigureSpec],
        conclusions: Sequence[Conclusion],
    ) -> None:
        """Print the first table and the conclusions, and write the HTML report."""
        _, first_table = tables[0]
        if not first_table.empty:
            click.echo(f"\n{first_table.head(20).to_string(float_format='{:.4f}'.format)}\n")
        for conclusion in conclusions:
            click.echo(" ".join(conclusion))
        write_report(
            self.staging_directory / REPORT_FILE_NAME,
            tables,
            figures,
            title=title,
            subtitle=subtitle,
            conclusions=conclusions,
            notes=self.notes,
            settings=_format_settings(self.options),
            versions=_get_versions(self.backend),
        )


def _format_settings(options: dict[str, Any]) -> dict[str, str]:
    values = {
        name: ", ".join(map(str, value)) if isinstance(value, tuple) else value
        for name, value in options.items()
    }
    return {name: str(value) for name, value in values.items() if value not in (None, "")}


def _get_versions(backend: str) -> dict[str, str]:
    module_names = dict.fromkeys(["mbgpu", "numpy", "pandas", "sklearn", backend])
    return {"python": platform.python_version()} | {
        name: importlib.import_module(name).__version__ for name in module_names
    }


def _raise_interrupt(signal_number: int, *_: Any) -> NoReturn:
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)


@contextmanager
def _use_signal_handler(handler: Any) -> Iterator[None]:
    """Install `handler` for the termination signals that are not ignored, in the main thread."""
    with ExitStack() as stack:
        for signal_number in _TERMINATION_SIGNALS:
            is_ignored = signal.getsignal(signal_number) is signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not is_ignored:
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield


@contextmanager
def _retry_interrupts() -> Iterator[None]:
    """Raise an interrupt repeatedly until it propagates out of this context.

    Python discards an exception raised in a finalizer or a weak reference's callback, of which
    Matplotlib runs thousands, and compiled code may convert it into another exception.
    """
    retries: list[tuple[int, threading.Timer]] = []

    def schedule_retry_and_raise(signal_number: int, _: Any) -> None:
        timer = threading.Timer(_INTERRUPT_RETRY_SECONDS, _thread.interrupt_main, [signal_number])
        retries.append((signal_number, timer))
        timer.start()
        _raise_interrupt(signal_number)

    try:
        with _use_signal_handler(schedule_retry_and_raise):
            yield
    finally:
        for _, timer in retries:
            timer.cancel()
        if retries:
            first_signal_number, _ = retries[0]
            _raise_interrupt(first_signal_number)


@contextmanager
def _record_warnings(run: Run) -> Iterator[None]:
    """Add warnings to the notes of `run`, and show each once."""
    with warnings.catch_warnings():
        show_warning = warnings.showwarning

        def record_warning(message: Any, category: Any, *arguments: Any) -> None:
            if category is DataWarning:
                run.add_notes(str(message))
            elif str(message) not in run.notes:
                run.notes.append(str(message))
                show_warning(message, category, *arguments)

        warnings.showwarning = record_warning  # type: ignore[assignment]
        yield


@contextmanager
def start_run(
    options: dict[str, Any], input_paths: Sequence[Path], *expected_file_names: str
) -> Iterator[Run]:
    """Select the device and yield a `Run`, whose results reach --out only if no error occurs."""
    backend, device = select_device(options["backend"], options["device"])
    options = options | {"backend": backend, "device": device}
    input_paths = [*input_paths, *filter(None, [options.get("metadata")])]
    with ExitStack() as stack:
        # SIGTERM and SIGHUP must unwind the stack too, so that the staged results are removed.
        stack.enter_context(_use_signal_handler(_raise_interrupt))
        manifest = {"settings": _format_settings(options), "versions": _get_versions(backend)}
        staging_directory = stack.enter_context(
            stage_results(
                options["out"], options["force"], input_paths, manifest, expected_file_names
            )
        )
        run = Run(options, staging_directory, backend, device)
        if options.get("memory"):
            stack.enter_context(memory_budget(options["memory"] * 1e6))
        if options.get("scheduler"):
            stack.enter_context(cluster.connect_client(options["scheduler"]))
        with _record_warnings(run), _retry_interrupts():
            yield run
    click.echo(f"Wrote {options['out']}")
