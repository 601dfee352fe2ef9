"""From options and file names to a dataset."""
