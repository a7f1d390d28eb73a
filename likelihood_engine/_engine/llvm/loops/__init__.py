"""The loops along a worker's rows, and the sums that they keep."""
