"""Bytes to records. A format is one module with a subclass of `base.Format`."""
