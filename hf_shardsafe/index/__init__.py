"""Record counts and offsets: found beside the shards, built by a scan, cached and checked."""
