"""From detections to figures, tables and pictures."""
