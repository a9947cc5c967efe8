"""A tuned model, written for serving."""
