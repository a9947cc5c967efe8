"""Turns a model, its options and a machine into a frozen plan of what lives where."""
