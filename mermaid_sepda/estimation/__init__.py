"""Fits noise fields, and the drift and template if they are unknown, to a cohort of images."""
