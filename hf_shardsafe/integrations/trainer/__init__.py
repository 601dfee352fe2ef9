"""`transformers.Trainer`: the mixin, its checkpoints, and exact evaluation."""
