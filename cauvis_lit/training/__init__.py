"""Lightning, and the files of a run."""
