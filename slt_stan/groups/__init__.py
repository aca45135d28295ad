"""Groups of observations as the units of WAIC and LOO, with their own effects integrated out."""
