"""A dataset as a tree of steps.

A `IndexedNode` has a length and can be read from any position, so it splits evenly and resumes on any topology.
Every other `Node` can only stream each consumer's part. `compose` keeps a tree a line wherever it can.
"""
