"""From the user's files to batches: files -> records -> examples -> token sequences -> cache -> micro-batches."""
