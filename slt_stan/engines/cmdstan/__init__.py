"""The boundary with CmdStan: finding it, compiling, and running programs."""
