"""Backends on the fused operators that Ascend's own packages ship. docs/ascend.md says what has run where."""
