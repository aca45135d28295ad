"""Where families written against version 0.1 find these two names."""

from slt_stan.engines.source import Source, packaged

__all__ = ["Source", "packaged"]
