"""The binding to the C++ in `csrc/`, and the same arithmetic in PyTorch operators."""
