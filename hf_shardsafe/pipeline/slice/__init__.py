"""`take`, `skip` and `shard`. They select the same records in every epoch and on any topology.

How that is done depends on the input. `rules.py` chooses among the files here.
"""
