"""What a dataset must notice of the framework that is reading it. Nothing here imports `hf`."""
