"""What a fine-tune will take, and how it should run. `outgrow finetune` runs the object that `outgrow plan` prints.

Nothing is imported here, so that the command can check its options before it pays for PyTorch.
"""
