"""The families' densities in NumPy, for hundreds of points at once.

Each is called the twin of the Stan program that defines the same density, and is checked against
it.
"""
