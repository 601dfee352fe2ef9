"""All that knows a framework's habits: torch's DataLoader, transformers, Accelerate and Lightning."""
