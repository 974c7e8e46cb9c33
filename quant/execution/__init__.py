"""Running a model on batches."""
