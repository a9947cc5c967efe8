import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    gc.collect()  # a model's limit on the allocator ends with the model
