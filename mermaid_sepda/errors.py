"""The errors that the package raises on purpose."""


class SepdaError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(SepdaError, ValueError):
    """An argument, file or setting cannot be used; the message names it."""


class ConvergenceError(SepdaError, RuntimeError):
    """A solver could not reach an answer that can be trusted."""
