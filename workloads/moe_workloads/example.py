"""The bundled trace: granite-3.1-1b-a400m-instruct on 32 chat prompts; one prefill, 96 decode steps."""

from pathlib import Path

EXAMPLE_TRACE = Path(__file__).parent / "data" / "granite_chat.csv.gz"
EXAMPLE_MODEL = "granite-3.1-1b"
