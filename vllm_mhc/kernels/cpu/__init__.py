"""The CPU backend: one fused, vectorised and threaded Numba kernel."""
