"""Grids and units, derivatives, interpolation and kernel symbols."""
