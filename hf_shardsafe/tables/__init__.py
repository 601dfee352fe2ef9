"""Tables about datasets, and datasets from tables: `metadata`, `subset` and `join`."""
