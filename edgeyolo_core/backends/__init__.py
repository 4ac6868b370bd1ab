"""The inference backends, their selection, and the comparison of their outputs."""
