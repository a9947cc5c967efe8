"""What transformers, peft and Accelerate need of outgrow, and outgrow of them."""
