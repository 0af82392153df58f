"""The `speed` settings, and sizing a forward pass for its device."""
