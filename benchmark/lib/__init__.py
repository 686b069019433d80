"""Helpers of the benchmark commands.

Importing this puts the checkout that it lies in ahead of any installed copy of the package. Otherwise a second
checkout would run the first one's trainers, and compare the code with itself.
"""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(CHECKOUT))


def markdown(header: list[str], rows: list[list[str]]) -> str:
    """A table, or nothing if it has no rows."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) if rows else ""
