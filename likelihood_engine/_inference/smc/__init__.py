"""Tempered particles with a learnt proposal."""
