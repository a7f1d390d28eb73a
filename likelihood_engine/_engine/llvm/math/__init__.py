"""Special functions, written as arithmetic on values."""
