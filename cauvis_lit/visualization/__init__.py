"""Drawings, plots, tables and the HTML report."""
