"""What differs between a CPU and a GPU, and the patches that speed up a CPU."""
