"""The equations of motion: transport, shooting, sampling and moments."""
