"""Seeded Stan programs whose free energy, n and pointwise terms are known exactly."""
