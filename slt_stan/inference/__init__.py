"""Sampling across modes and the free energy, on any NumPy density. `pipeline` has the steps."""
