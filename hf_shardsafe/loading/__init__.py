"""Epochs, saved states and step agreement, with no torch."""
