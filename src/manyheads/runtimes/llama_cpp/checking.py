"""Check a GGUF file: in llama.cpp where that is installed, and otherwise by reading it back."""

import os
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from jaxtyping import Float
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel
from manyheads.runtimes.llama_cpp.tensors import FileTensor

# Of llama.cpp's programs, this one gives both its tokens and its predictions, and opens no port.
_PROGRAM = "llama-perplexity"
_LONGEST_CHUNK = 128
_SPARE_TOKENS = 16  # llama.cpp needs two whole chunks, even if it finds fewer tokens than we do
_VALUES_AT_ONCE = 2**22
_BYTES_AT_ONCE = 2**24
_HEADER_BYTES = 20
# The mean KL divergence, in nats, that rounding can explain. A misplaced weight gives far more.
_MOST_DIVERGENCE = {"f32": 1e-3, "f16": 1e-2, "q8_0": 0.1}
_TEXT = """The night train stopped twice before the border, and both times nobody got on. In the last carriage a
woman was teaching her grandson to play cards. He lost the first three games,
asked whether they could change the rules, and then lost the fourth.
By morning the fields had turned to hills, and he had won once. "That's enough," she said. "We'll stop
while you're ahead." They shared the last of the bread and watched the river come and go between the trees.

def mean(values):
    total =  0.0  # a running sum
\tfor value in values: total += value
    return total / len(values)

On 17 May 1998 it cost $1,234.56, up 1000000%. Très naïve! 今天的天气很好。 🙂👍🏽

1. Deal.

2. Play.

At the end of the line there was a small station with one bench, one lamp and a timetable from the year before. They sat
down to wait for the bus, and the boy dealt the cards again."""


@dataclass(frozen=True)
class RuntimeCheck:
    difference: float  # the largest, in log-probability
    warnings: list[str]


def check_in_llama_cpp(
    hooked: HookedModel, backend: Tokenizer, path: Path, precision: str, context: int
) -> RuntimeCheck | None:
    """Compare llama.cpp's tokens with `backend`'s, and its predictions with the model's. None without llama.cpp."""
    program = shutil.which(_PROGRAM)
    if program is None:
        return None
    tokenizing = Tokenizing(hooked)
    text_tokens = tokenizing.checked(backend.encode(_TEXT, add_special_tokens=False).ids)
    own_tokens = [*tokenizing.default_specials[0], *text_tokens]
    chunk = min(context, _LONGEST_CHUNK, (len(own_tokens) - _SPARE_TOKENS) // 2)
    tokens, found, floor = _run(program, path, chunk)

    # llama.cpp predicts only the second half of a chunk, and saves no log-probability below a floor.
    expected = _log_probabilities(hooked, tokens[:chunk])[chunk // 2 : -1]
    errors = expected.maximum(floor) - found
    divergence = (expected.exp() * errors).sum(-1).abs().mean().item()
    if not divergence <= _MOST_DIVERGENCE[precision]:
        remedy = "update llama.cpp" if precision == "f32" else "try --precision f32"
        raise ManyheadsError(
            f"in llama.cpp the file's predictions are {divergence:.3g} nats from the model's own, so nothing was "
            f"written; remove any hooks from the model, or {remedy}"
        )
    return RuntimeCheck(errors.abs().max().item(), _token_warnings(hooked, own_tokens, tokens))


def read_back(path: Path, written: Sequence[FileTensor]) -> None:
    listed = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    # The reader's own arrays are mapped, and would hold all of the file in memory beside the model.
    with path.open("rb") as file:
        for tensor in written:
            file.seek(listed[tensor.name].data_offset)
            checksum = 0
            for left in range(int(listed[tensor.name].n_bytes), 0, -_BYTES_AT_ONCE):
                checksum = zlib.crc32(file.read(min(left, _BYTES_AT_ONCE)), checksum)
            if checksum != tensor.checksum:
                raise ManyheadsError(
                    f"{tensor.name} came back changed, so nothing was written; check the disk"
                )


def _run(
    program: str, path: Path, chunk: int
) -> tuple[list[int], Float[Tensor, "positions vocabulary"], Float[Tensor, "positions 1"]]:
    """llama.cpp's tokens for the text, its log-probabilities on the first chunk, and their floor."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        saved = Path(folder, "logits.bin")
        text.write_bytes(_TEXT.encode())
        command = [program, "-m", path, "-f", text, "--kl-divergence-base", saved, "-c", chunk, "-b", chunk]
        command += ["-t", torch.get_num_threads(), "-ngl", 0, "-ctk", "f32", "-ctv", "f32"]
        # Flash attention would round the cache to 16 bits. Its flag has changed between releases, unlike this.
        environment = os.environ | {"LLAMA_ARG_FLASH_ATTN": "off"}
        run = subprocess.run(
            [str(part) for part in command], env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        content = saved.read_bytes() if saved.exists() else b""
        # It can give up, and still exit with 0.
        if run.returncode or len(content) <= _HEADER_BYTES:
            lines = run.stderr.decode(errors="replace").splitlines() or [f"exit status {run.returncode}"]
            reason = next((line for line in lines if "error" in line.lower()), lines[-1])
            raise ManyheadsError(
                f"{program} could not run the file, so nothing was written ({reason.strip()}); update llama.cpp"
            )

    # The file holds a tag, three sizes, the tokens, and a record for each predicted position.
    _, vocabulary, chunks = np.frombuffer(content, "i4", count=3, offset=len("_logits_")).tolist()
    tokens = np.frombuffer(content, "i4", count=chunks * chunk, offset=_HEADER_BYTES)
    record = np.dtype(
        [("step", "f4", (1,)), ("floor", "f4", (1,)), ("steps", "u2", (vocabulary + vocabulary % 2,))]
    )
    records = np.frombuffer(
        content, record, count=chunk - 1 - chunk // 2, offset=_HEADER_BYTES + tokens.nbytes
    )
    found = records["floor"] + records["step"] * records["steps"][:, :vocabulary]
    return tokens.tolist(), torch.tensor(found), torch.tensor(records["floor"].copy())


def _token_warnings(hooked: HookedModel, expected: list[int], found: list[int]) -> list[str]:
    for index, (own, other) in enumerate(zip(expected, found, strict=False)):
        if own != other:
            where = hooked.tokenizer.decode(expected[index : index + 4])
            return [
                f"llama.cpp splits some text into other tokens than the tokenizer does, such as {where!r}. The model "
                "may answer a little worse there."
            ]
    return []


def _log_probabilities(hooked: HookedModel, ids: list[int]) -> Float[Tensor, "positions vocabulary"]:
    [batch] = hooked.batches([Example(ids)])
    with _InFloat32():
        return hooked.outputs(batch)[0].log_softmax(-1).cpu()


class _InFloat32(TorchFunctionMode):
    """Run a model that is stored in 16 bits in float32, widening only a few rows of one matrix at a time."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is functional.linear:
            return _linear_in_float32(*arguments, **(keywords or {}))
        result = function(*arguments, **(keywords or {}))
        return result.float() if function is functional.embedding else result


def _linear_in_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    parts = weight.split(max(1, _VALUES_AT_ONCE // max(1, weight.shape[1])))
    outputs = torch.cat([inputs @ part.float().T for part in parts], -1)
    return outputs if bias is None else outputs + bias
