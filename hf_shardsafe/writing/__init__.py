"""`write` and `pack`: rows and loose files to even, indexed tar shards."""
