"""Kept for families written against version 0.1, which import `compiler`."""
