"""The plugin's face towards `datasets`: builders, features, the streaming dataset and registration."""
