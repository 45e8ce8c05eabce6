"""Paths that tests in several directories read."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
KEANE_CSV = ROOT / "examples" / "keane.csv"
