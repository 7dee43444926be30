"""Running a command and reading its results."""

import pandas as pd
from click.testing import CliRunner

from mbgpu.cli import main


def run_command(command_line, exit_code=0):
    """Run `mbgpu command_line`, assert its `exit_code`, and return its output."""
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def read_table(path):
    return pd.read_csv(path, index_col=0, converters={0: str})
