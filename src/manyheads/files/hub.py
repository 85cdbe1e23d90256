"""Names on the Hugging Face Hub, and failures to fetch from it."""

import os

from manyheads.errors import ManyheadsError


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """Whether this is `name`, `owner/name` or `owner/name/subfolder`, and not a path, even a mistyped one."""
    if not isinstance(source, str) or source == "-" or os.path.lexists(source):
        return False
    if (
        source.startswith((".", "/", "~"))
        or source.lower().endswith((".json", ".gguf"))
        or set(source) & set("\\:")
    ):
        return False
    parts = source.rstrip("/").split("/")
    return len(parts) <= 2 or not os.path.lexists(parts[0])


def hub_error(error: BaseException, name: str) -> ManyheadsError | None:
    """An error in the words of the Hub's client, if the Hub or the network caused this one."""
    from huggingface_hub import errors

    http_error = errors.HfHubHTTPError.__bases__[0]  # the base of all the errors of its HTTP library
    kinds = http_error, errors.HFValidationError, errors.EntryNotFoundError, errors.OfflineModeIsEnabled
    reasons = []
    cause: BaseException | None = error
    while cause is not None:  # transformers and datasets wrap the client's errors in their own
        if isinstance(cause, kinds):
            reasons.append(" ".join(str(cause).split()) or type(cause).__name__)
        if isinstance(cause, errors.HfHubHTTPError):  # the Hub's answer, which has no deeper cause
            break
        cause = cause.__cause__
    if not reasons:
        return None
    return ManyheadsError(f"{name} is not a local path, and the Hub did not give it: {' '.join(reasons)}")
