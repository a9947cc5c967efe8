"""`prepare` and `release`, and the engine that owns all that `prepare` installs on a model."""
