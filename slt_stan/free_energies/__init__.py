"""A free energy as a result: its estimate, its ladder of temperatures, and its file."""
