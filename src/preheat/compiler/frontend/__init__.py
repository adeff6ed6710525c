"""Front ends, which turn a model into the IR."""
