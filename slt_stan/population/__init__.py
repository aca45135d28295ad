"""Sampling across modes, and normalising constants. It sees a model only as a `target.Target`."""
