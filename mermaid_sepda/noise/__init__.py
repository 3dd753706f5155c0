"""Noise families, the lattices that they stand on, and their covariance."""
