"""Mixed precision: where tensors change dtype, and the loss scale."""
