from tests.kernels.paths import path  # noqa: F401
