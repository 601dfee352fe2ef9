"""Spans in, checked records out: prefetch and the error policy."""
