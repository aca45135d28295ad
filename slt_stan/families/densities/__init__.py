"""The families' densities in NumPy, for hundreds of points at once.

Each is checked against the Stan program that defines the same density.
"""
