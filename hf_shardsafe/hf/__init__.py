"""The `datasets` plugin: registration, the builders and the streaming dataset."""
