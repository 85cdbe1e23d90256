"""Turn each way in which loading fails into one error that names the cause and the remedy."""

import importlib.util
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.hub import hub_error
from manyheads.loading.source import Source

_LFS_POINTER = b"version https://git-lfs"
_NO_WEIGHTS = re.compile(r"file named (model\.safetensors|pytorch_model\.bin)")
_ESCAPE_CODE = re.compile(r"\x1b\[[0-9;]*m")


@contextmanager
def explained(what: str, source: Source) -> Iterator[None]:
    """`what` is the config, the weights, the tokenizer or the adapter."""
    try:
        yield
    except ManyheadsError:
        raise
    # A damaged folder surfaces as nearly any exception, from any of several libraries.
    except Exception as error:
        refusal = None if source.is_folder else hub_error(error, source.name, source.revision)
        reason = _reason(what, source, error)
        raise refusal or ManyheadsError(f"cannot load the {what} of {source.name}: {reason}") from error


def _reason(what: str, source: Source, error: Exception) -> str:
    message = _ESCAPE_CODE.sub("", str(error)).strip()
    first_line = message.partition("\n")[0].rstrip(".") or type(error).__name__
    if pointer := _lfs_pointer(source):
        return f"{pointer.name} is only a Git LFS pointer; run `git lfs pull` in that folder"
    if isinstance(error, pickle.UnpicklingError) and (unsafe := re.search(r"GLOBAL (\S+)", message)):
        return (
            f"its pickle holds more than tensors ({unsafe[1]}), and unpickling that could run any code. If you trust "
            "it, load it with from_pretrained(..., weights_only=False), and write safetensors with save_pretrained"
        )
    if "trust_remote_code=True" in message:
        return "it needs the checkpoint's own code; pass --trust-remote-code if you trust that code"
    if re.search("sentencepiece|tiktoken|protobuf", message, re.IGNORECASE) and not _reads_sentencepiece():
        return "it has no tokenizer.json, and a SentencePiece model needs: pip install sentencepiece protobuf"
    if isinstance(error, ImportError):
        return " ".join(message.split())  # transformers names the package to install
    if isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message:
        return "there is too little memory; try --dtype bf16, or use a larger machine"
    if _NO_WEIGHTS.search(message):
        return (
            "it has neither model.safetensors nor pytorch_model.bin; give the PyTorch checkpoint, not a GGUF, ONNX "
            "or TensorFlow export of it"
        )
    if what == "config":
        return f"{' '.join(message.split())}; correct its config.json"
    return f"{first_line}; check that its files are complete, or download it again"


def _lfs_pointer(source: Source) -> Path | None:
    """A clone made without Git LFS has a few lines of text in the place of each large file."""
    needed = ("*.safetensors", "pytorch_model*.bin", "*.model", "tokenizer.json")
    paths = (
        [path for pattern in needed for path in Path(source.location).glob(pattern)]
        if source.is_folder
        else []
    )
    small = (path for path in paths if path.is_file() and path.stat().st_size < 1024)
    return next((path for path in small if path.read_bytes().startswith(_LFS_POINTER)), None)


def _reads_sentencepiece() -> bool:
    return all(importlib.util.find_spec(name) for name in ("sentencepiece", "google", "google.protobuf"))
