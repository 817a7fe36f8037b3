"""Descriptions of mHC variants and checkpoints."""
