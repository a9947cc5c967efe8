"""From the user's files to batches: files -> rows -> examples -> token sequences -> cache -> micro-batches."""
