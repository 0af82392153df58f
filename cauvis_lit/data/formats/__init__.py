"""One reader for each label format, and detecting which format a folder has."""
