"""The engine that interprets. stanli runs in worker processes, so that a crash costs nothing."""
