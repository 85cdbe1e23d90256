"""Export a model for llama.cpp: choose its architecture, write the file, and check it."""

import shlex

from manyheads.files.writing.atomic import writing_file
from manyheads.models.model import HookedModel
from manyheads.runtimes.llama_cpp.architecture import choose_architecture
from manyheads.runtimes.llama_cpp.checking import check_in_llama_cpp, read_back
from manyheads.runtimes.llama_cpp.ollama import write_modelfile
from manyheads.runtimes.llama_cpp.tensors import precision_notes
from manyheads.runtimes.llama_cpp.tokenizer import published_backend, tokenizer_notes
from manyheads.runtimes.llama_cpp.writing import write_gguf
from manyheads.runtimes.targets import Target, Written
from manyheads.runtimes.transformers.tokenizer_files import published_tokenizer, unpublished_notes

_UNCHECKED = "llama-perplexity is not on PATH, so the file was only read back, and not run."


def export(hooked: HookedModel, target: Target) -> Written:
    architecture = choose_architecture(hooked)
    published = published_tokenizer(hooked)
    backend = published_backend(hooked, published)
    with writing_file(target.path, overwrite=target.overwrite) as staged:
        tensors, warnings = write_gguf(hooked, backend, architecture, target.precision, staged)
        check = check_in_llama_cpp(hooked, backend, staged, target.precision, architecture.context)
        if check is None:
            read_back(staged, tensors)

    notes = [*architecture.notes, *precision_notes(tensors, target.precision), *tokenizer_notes(backend)]
    warnings += unpublished_notes(hooked, published)
    command = ["llama-completion", "-m", str(target.path), "-n", "32", "-p", "Once upon a time"]
    if hooked.tokenizer.chat_template:
        command = ["llama-cli", "-m", str(target.path)]
        ollama_notes, ollama_warnings = write_modelfile(hooked, target.path)
        notes += ollama_notes
        warnings += ollama_warnings
    return Written(
        bytes=target.path.stat().st_size,
        architecture=architecture.name,
        checked=check.difference if check else None,
        command=shlex.join(command),
        notes=notes if check else [*notes, _UNCHECKED],
        warnings=warnings + (check.warnings if check else []),
    )
