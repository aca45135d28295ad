"""Sampling across modes and the free energy, on any NumPy density. `constants` has the steps.

Words that these modules share:
position: a row of unconstrained coordinates. Its score is the log density's gradient there.
total: the log likelihood of all the data.
climb: a run of L-BFGS. It ends at a top, or peak; peaks with no valley between them are one mode.
population: one independent run of sequential Monte Carlo. A rung is one of its temperatures.
wall: an edge beyond which the density is zero, and which no declared bound accounts for.
"""
