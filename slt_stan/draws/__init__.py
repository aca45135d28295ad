"""Fits, which hold draws in ArviZ's layout: their format, their diagnostics, and their import."""
