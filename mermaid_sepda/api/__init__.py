"""The public `estimate` and `Fit`, which join the core to the questions, files and figures built on it."""
