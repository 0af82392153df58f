"""The checks and timings of `cauvis-lit doctor`."""
