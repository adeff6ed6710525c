"""Training steps, beside eager PyTorch and torch.compile."""
