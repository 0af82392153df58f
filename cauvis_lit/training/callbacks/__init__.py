"""The Lightning callbacks of `fit`."""
