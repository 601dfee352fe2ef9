"""Looking at a dataset, and at a job, before running it."""
