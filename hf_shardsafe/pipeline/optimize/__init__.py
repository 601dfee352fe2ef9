"""Rules that put a new step lower in the tree than where it was asked for, so that it acts on reads and not on rows.

The shape of the tree decides the order of the records, so these rules are part of the state format.
"""
