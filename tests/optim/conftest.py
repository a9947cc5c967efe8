import pytest
import torch

from tests.kernels.paths import path  # noqa: F401


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
