"""Lightning. Every Trainer loads this package through an entry point, so it imports neither `datasets` nor `torch`."""
