"""What `cauvis-lit doctor` checks and times, and how each part gets a process of its own."""
