"""What runs Stan. `protocol` is the only door, and `choice` picks who stands behind it."""
