"""Finds and repairs problems in a data set, and keeps near-duplicates out of its val split."""
