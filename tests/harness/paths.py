"""Where things lie in the checkout."""

from pathlib import Path

__all__ = ["PROGRAMS", "ROOT", "TESTS"]

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
PROGRAMS = TESTS / "programs"
