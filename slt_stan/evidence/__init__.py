"""The free energy itself: by populations, by a bridge or by a ladder."""
