"""The `speed` settings, CUDA graphs, and the automatic `device_batch_size`."""
