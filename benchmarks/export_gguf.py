"""GGUF's figures in docs/export.md: `python -m benchmarks.export_gguf agreement|speed INTACT EDITED...`.

`agreement` sets llama.cpp beside transformers, and `speed` runs llama-bench. llama.cpp must be on PATH, and
MANYHEADS_TEST_DATA names the folder of corpora. `--folder` keeps the files, or uses those that are already there.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

import manyheads
from benchmarks.judging import CORPORA, print_rows

WINDOW = 256
WINDOWS = 4
GREEDY_TOKENS = 32
PROMPT = "The history of the bicycle begins in"
TEXTS = [
    "It's a truth universally acknowledged; WE'LL see, won't we?\n\nChapter 2",
    "def f(x):\n    if x:\n\t\treturn {'a':  1,\n        2: [x ** 2]}  # ok\r\n",
    "3.14159 1000000 2024-05-17   42 ½",
    "🙂 👍🏽 👨‍👩‍👧 🇫🇷",
    "今天的天气很好\N{FULLWIDTH COMMA}我们去公园散步吧。",
]


def llama(program: str, file: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [program, "-m", *map(str, [file, *arguments])]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=True
    )


def tokens_in_llama_cpp(file: Path, text: str) -> list[int]:
    source = file.with_suffix(".txt")
    source.write_bytes(text.encode())
    return json.loads(
        llama("llama-tokenize", file, "-f", source, "--ids", "--no-escape", "--log-disable").stdout
    )


@torch.no_grad()
def agreement(name: str, file: Path) -> dict[str, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=True
    )
    # This class follows tokenizer.json as it is.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    threads = ["-t", torch.get_num_threads()]
    same_tokens = [tokens_in_llama_cpp(file, text) == tokenizer(text).input_ids for text in TEXTS]

    text = (CORPORA / "wikitext2/test.txt").read_text(encoding="utf-8")[: 8 * WINDOW * WINDOWS]
    source = file.with_suffix(".txt")
    source.write_bytes(text.encode())
    run = llama(
        "llama-perplexity",
        file,
        "-f",
        source,
        "-c",
        WINDOW,
        "-b",
        WINDOW,
        "--chunks",
        WINDOWS,
        "-v",
        *threads,
    )
    log = run.stdout + run.stderr
    windows = torch.tensor(tokenizer(text).input_ids[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)
    if windows[0, 0] == tokenizer.bos_token_id:
        windows[:, 0] = tokenizer.bos_token_id  # llama-perplexity starts each window so
    # It scores only the second half of each window.
    logits = model(windows, logits_to_keep=WINDOW // 2).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, WINDOW // 2 + 1 :].flatten())

    prompt = tokenizer(PROMPT, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=GREEDY_TOKENS, do_sample=False)[0]
    expected = tokenizer.decode(written[prompt.input_ids.shape[1] :], skip_special_tokens=True)
    greedy = ["-n", GREEDY_TOKENS, "--temp", 0, "-c", WINDOW, "-no-cnv", "--no-display-prompt", *threads]
    found = llama("llama-completion", file, "-p", PROMPT, *greedy).stdout
    return {
        "perplexity, transformers": loss.exp().item(),
        "llama.cpp": float(re.findall(r"PPL = ([\d.]+)", log)[-1]),
        "greedy text agrees": found.removesuffix("[end of text]").strip() == expected.strip(),
        f"texts of {len(TEXTS)} with equal tokens": sum(same_tokens),
        "file, MiB": file.stat().st_size / 2**20,
        f"cache at {WINDOW} tokens, MiB": float(re.findall(r"kv_cache: size = +([\d.]+) MiB", log)[-1]),
    }


def speed(file: Path) -> dict[str, float]:
    threads = ["-t", torch.get_num_threads(), "-r", 3, "-o", "json"]
    [prefill] = json.loads(llama("llama-bench", file, "-p", 512, "-n", 0, *threads).stdout)
    [decode] = json.loads(llama("llama-bench", file, "-p", 0, "-n", 64, "-d", 1024, *threads).stdout)
    return {
        "file, MiB": file.stat().st_size / 2**20,
        "prefill of 512, tokens/s": prefill["avg_ts"],
        "decoding after 1,024, tokens/s": decode["avg_ts"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["agreement", "speed"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            file = Path(arguments.folder or scratch, f"{Path(name).name}-{arguments.precision}.gguf")
            if not file.exists():
                print(manyheads.export(name, file, to="gguf", precision=arguments.precision).to_dict())
            title = Path(name).name if rows else "Intact"
            rows[title] = agreement(name, file) if arguments.measure == "agreement" else speed(file)
    print_rows(arguments.precision, rows)


if __name__ == "__main__":
    main()
