"""The CPU, and any GPU that is not CUDA's, as a `DeviceInterface`. tests/gpu/test_accelerators.py has the others."""

import re
from pathlib import Path

import pytest
import torch

import outgrow as og
from outgrow import devices
from tests.devices.contract import *  # noqa: F403


@pytest.fixture(params=["cpu", "this machine's accelerator"])
def interface(request):
    if request.param == "cpu":
        return devices.interface_for(torch.device("cpu"))
    if devices.gpus() or not torch.accelerator.is_available():
        pytest.skip("needs a GPU that is not CUDA's")
    return devices.interface_for(torch.accelerator.current_accelerator())


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_every_accelerator_gets_a_tier_of_its_own(kind):
    assert isinstance(devices.accelerator_for(torch.device(kind)), devices.Accelerator)
    assert devices.accelerator_for(torch.device("cpu")) is devices.accelerator_for(torch.device("meta")) is None


def test_only_the_devices_package_names_cuda():
    """Messages and comments may say the word. The switches in `torch.backends.cuda` hold on every device."""
    root = Path(og.__file__).parent
    in_code = re.compile(r"""(?<!backends)\.(is_)?cuda\b|["']cuda(:\d*)?["']|import cuda\b""")
    naming = [path.relative_to(root) for path in root.rglob("*.py") if in_code.search(path.read_text("utf-8"))]
    assert {path.parts[0] for path in naming} == {"devices"}, naming
