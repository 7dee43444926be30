"""The `mbgpu` command. Subcommands import heavy libraries lazily, so that `--help` is fast."""

import warnings
from typing import Any

import click

from mbgpu import __version__
from mbgpu._backends.diagnostics import list_backends
from mbgpu._types import FactorizationError
from mbgpu.cli.bench import bench
from mbgpu.cli.commands import COMMANDS
from mbgpu.cli.demo import demo

_EXPECTED_ERRORS = (ValueError, TypeError, ImportError, OSError, MemoryError, FactorizationError)


class _ErrorFormattingGroup(click.Group):
    """Prints expected errors and warnings as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
            click.echo(f"Warning: {message}", err=True)

        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except _EXPECTED_ERRORS as error:
                raise click.ClickException(str(error)) from error


@click.group(cls=_ErrorFormattingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Find the common and distinctive components of data blocks."""


@main.command()
def info() -> None:
    """List the backends and their devices."""
    click.echo(f"mbgpu {__version__}")
    for backend, version, devices, hint in list_backends():
        device_list = ", ".join(f"{name} ({kind})" for name, kind in devices.items()) or "no device"
        click.echo(f"{backend:6} {hint or f'{version:12} {device_list}'}")


for command in (*COMMANDS, demo, bench):
    main.add_command(command)
