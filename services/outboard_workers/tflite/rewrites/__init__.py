"""Equivalent forms of nodes. A rewrite knows no target, and each stands alone."""
