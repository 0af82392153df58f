"""Finding and cleaning problems in a data set, and duplicates between its splits."""
