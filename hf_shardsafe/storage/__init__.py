"""Checked byte ranges from local files and URLs, with retries and bounded prefetch."""
