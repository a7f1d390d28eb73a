"""Mock catalogues with a known truth: what all kinds share, and sources of one property."""
