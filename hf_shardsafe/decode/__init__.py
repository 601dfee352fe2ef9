"""Records to rows: codecs, feature inference, casts and output formats."""
