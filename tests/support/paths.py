"""Where the checkout's files are."""

from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
CASES_FOLDER = ROOT / "tests/cases"
