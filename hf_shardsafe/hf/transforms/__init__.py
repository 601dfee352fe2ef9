"""What the dataset's methods do to rows: calling users' functions, editing columns, casting, and decoding late."""
