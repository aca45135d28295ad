"""The Stan language: tokens, syntax, parser, printer and types. Tempering is not known here."""
