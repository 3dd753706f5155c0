"""Noise families in one registry, their sums, the lattices that they stand on, and their covariance."""
