"""A dataset as a tree of steps, with one file for each operation.

Every node can stream a consumer's rows from a position, which says what is unread. A node that `is_indexed` also has
a length, and can be read at any row. docs/architecture.md shows how to add a step.
"""
