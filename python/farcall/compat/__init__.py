"""What exists only for torch's sake: the switch, and the modules that it puts behind torch's names.

This package loads at interpreter start when the switch is on, so it imports nothing itself.
"""

__all__: list[str] = []
