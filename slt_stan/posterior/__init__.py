"""A model bound to its data, and its tempered Stan program as a target for the samplers."""
