"""The same programs timed on farcall and on torch's RPC, in turns. See `python -m benchmarks --help`."""
