"""The torch DataLoader that splits, evens out and resumes."""
