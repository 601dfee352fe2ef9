"""Parquet files as a counted source. Footers give the counts, and a shuffle moves whole row groups."""
