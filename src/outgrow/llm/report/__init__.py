"""What a run shows of itself: report.html, and logs for TensorBoard."""
