"""Tables about datasets, and datasets from tables: `metadata`, `subset`, `join` and `write`."""
