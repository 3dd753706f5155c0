"""Shooting registration, its Hessian, and the low-rank Laplace posterior."""
