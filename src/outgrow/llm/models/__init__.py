"""Hugging Face models: finding, building, adapting and running them."""
