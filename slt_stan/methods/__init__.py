"""The ways to draw a fit or to estimate a free energy. `router` chooses among them."""
