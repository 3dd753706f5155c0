"""A registration is a transform, a likelihood and a prior. Pairs and cohorts share all three."""
