"""Files, output folders and the terminal."""
