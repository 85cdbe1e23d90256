"""`python -m support.freeze`, in `tests/`, adds to `release/frozen/` what is new. It changes and drops nothing."""

import json
import tempfile
from pathlib import Path

from manyheads.edit.journal import JOURNAL_VERSION
from manyheads.plan import RECORD_VERSION

from support.saved_formats import FROZEN, checkpoints, journals


def _write_once(path, make):
    if not path.exists():
        entries = [
            f" {json.dumps(name)}: {json.dumps(entry, sort_keys=True)}" for name, entry in make().items()
        ]
        path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _write_once(FROZEN / f"checkpoints-{RECORD_VERSION}.json", lambda: checkpoints(Path(scratch)))
        source = json.loads((FROZEN / "checkpoints-1.json").read_text())["stock-llama-as-mistral"]
        _write_once(FROZEN / f"journals-{JOURNAL_VERSION}.json", lambda: journals(source, Path(scratch)))
