"""Optimisers and linear algebra. They know nothing of images."""
