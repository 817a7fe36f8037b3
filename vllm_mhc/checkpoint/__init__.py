"""Making and checking mHC checkpoints."""
