"""One reader for each label format. `exports.py` describes how a folder becomes splits."""
