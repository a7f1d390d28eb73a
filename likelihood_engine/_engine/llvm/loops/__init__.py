"""The loops along a worker's strips, and the sums that they keep."""
