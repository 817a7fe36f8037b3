"""Check, then time, implementations of the operators side by side on any device."""
