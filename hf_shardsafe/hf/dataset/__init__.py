"""The streaming dataset and its methods."""
