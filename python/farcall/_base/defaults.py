"""The settings that hold where a program gives none. They are torch's."""

__all__ = ["DEFAULT_INIT_METHOD", "DEFAULT_THREADS", "DEFAULT_TIMEOUT", "UNSET_TIMEOUT"]

DEFAULT_INIT_METHOD = "env://"
DEFAULT_THREADS = 16
DEFAULT_TIMEOUT = 60.0
# As a call's timeout, this stands for the agent's default.
UNSET_TIMEOUT = -1.0
