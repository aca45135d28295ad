"""The kinds of item that a class can have: answers, measurements and counts."""
