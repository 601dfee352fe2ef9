"""Finding the record that each row of a table names, by its key and its shard."""
