"""Every private name of torch's that farcall uses, by the feature that needs it. See `lookup`.

The switch loads this package as Python starts, so it imports nothing itself.
"""
