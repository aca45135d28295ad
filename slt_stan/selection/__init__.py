"""Rank models: from finished fits, or from the data."""
