"""Using a finished model within a budget: scores on data, and conversations."""
