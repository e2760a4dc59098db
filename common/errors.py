"""The error for mistakes that the user can put right."""


class UsageError(ValueError):
    """Bad input or settings. The message names the cause and the fix, in a line or two.

    The `litflock` command prints it without a traceback and exits with status 2.
    """
