"""Sampling a likelihood that depends on a product of parameters, such as B * A.

NUTS crawls along the curved ridges of such a product. But the density is normal in each factor
given the rest, and the ridges are the orbits of a symmetry. Both facts are found from gradients.
"""
