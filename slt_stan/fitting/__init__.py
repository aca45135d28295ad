"""Model and data -> fit."""
