"""The backward pass and the update: accumulation, clipping, and the rule that updates each parameter group."""
