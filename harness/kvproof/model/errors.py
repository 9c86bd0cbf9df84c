"""The errors that kvproof reports to its user without a traceback."""


class KvproofError(Exception):
    """Base class. The message names the cause and, where there is one, the next move."""


class UsageError(KvproofError):
    """A wrong command, config or input file. Exit status 2."""


class CannotTell(KvproofError):
    """A broken environment or driver stands between kvproof and a verdict. Verdict `error`, exit status 3."""


class Inconclusive(CannotTell):
    """Nothing is broken, but a scenario's rounding bound is too wide to tell right from wrong."""
