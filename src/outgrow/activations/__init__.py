"""What becomes of the tensors that autograd saves for backward: kept, moved into the store, or computed again."""
