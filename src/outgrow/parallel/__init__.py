"""Training over several ranks: ZeRO along the mesh's "dp" axis, tensor parallelism along its "tp" axis."""
