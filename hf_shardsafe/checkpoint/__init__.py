"""Saved states: what they hold, and how one is matched to the dataset that resumes it."""
