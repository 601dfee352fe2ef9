"""The leaves of a pipeline. One is `counted`, and read by record number, or `ranged`, and read by parts of shards."""
