"""Stan source in, tempered Stan source out. `rewrite.temper` is the way in."""
