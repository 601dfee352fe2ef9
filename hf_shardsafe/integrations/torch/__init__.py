"""PyTorch: `hf_shardsafe.DataLoader`, the rank that it reads for, and its workers."""
