"""Building blocks that know nothing of detectors."""
