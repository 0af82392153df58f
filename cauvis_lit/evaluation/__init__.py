"""Metrics: average precision, error analysis, and measurements of the adapter."""
