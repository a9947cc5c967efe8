"""Fine-tuning of Hugging Face causal language models, through outgrow's public interface.

Nothing is imported here, so that the command can check its options before it pays for PyTorch.
"""
