"""Weigh the models that leave out some of one program's terms, and average over them."""
