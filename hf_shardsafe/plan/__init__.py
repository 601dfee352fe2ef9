"""Who reads what, and in which order. Pure functions: no I/O, and memory in proportion to the shards.

Saved positions are replayed through this arithmetic, so every result here is part of the state format.
"""
