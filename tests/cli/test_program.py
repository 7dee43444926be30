import subprocess
import sys

import pytest
from click.testing import CliRunner

from mbgpu.cli import main


def test_info_lists_devices_or_installation_hint():
    output = subprocess.check_output([sys.executable, "-m", "mbgpu", "info"], text=True)
    lines = {line.split()[0]: line for line in output.splitlines()}
    assert "cpu" in lines["numpy"]
    assert "cuda" in lines["cupy"] or "no device" in lines["cupy"]


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_demo_recovers_simulated_components(name):
    pytest.importorskip(name)
    result = CliRunner().invoke(main, ["demo", "--backend", name], catch_exceptions=False)
    assert f"Backend {name}, device cpu" in result.output
    assert "common common   mRNA   mRNA  miRNA" in result.output
    assert "2 mostly in mRNA, 2 common, 1 mostly in miRNA" in result.output


def test_unavailable_device_gives_error_without_traceback():
    result = CliRunner().invoke(main, ["demo", "--backend", "numpy", "--device", "cuda"])
    assert result.exit_code == 1
    assert result.output.startswith("Error: device 'cuda' is not available")
