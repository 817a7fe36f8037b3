"""What the commands run: one folder each, and the few modules that they share."""
