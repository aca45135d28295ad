"""The local learning coefficient: how complex a model is at one point."""
