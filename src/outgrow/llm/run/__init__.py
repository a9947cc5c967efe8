"""A fine-tuning run, from its options to its output folder."""
