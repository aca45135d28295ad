"""A user's Stan program as a model: reading it, checking our rewrites of it, and its posterior."""
