"""Train an object detector on one domain so that it holds up in others."""
