"""Names on the Hugging Face Hub, and the cause and remedy of each way in which fetching from it fails."""

import os
from collections.abc import Iterator

from manyheads.errors import ManyheadsError

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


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


def hub_location(name: str) -> tuple[str, str]:
    """The repository and the subfolder in it, which may be "". A local path comes back as it is."""
    if not is_hub_name(name):
        return name, ""
    parts = name.rstrip("/").split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def hub_error(error: BaseException, name: str, revision: str | None = None) -> ManyheadsError | None:
    """The error to raise if the Hub or the network caused this one, and otherwise None.

    transformers and datasets wrap the Hub's errors in their own, so the whole chain of causes is searched.
    """
    from huggingface_hub import errors

    causes = list(_causes(error))
    for cause in causes:
        problem = _refusal(cause, revision) or _connection_problem(cause)
        if problem:
            return ManyheadsError(f"{name} {problem}")
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes):
        return ManyheadsError(f"{name} is not in the cache and could not be fetched; check the connection")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: BaseException, revision: str | None) -> str | None:
    """What the Hub answered."""
    from huggingface_hub import errors, get_token

    if isinstance(error, errors.HFValidationError):
        return "is neither a local path nor a valid name on the Hub; check the name, which reads owner/name"
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        if get_token() is None:
            return f"is gated, and you are not logged in; accept its terms on its Hub page, then {_LOG_IN}"
        return "is gated, and your account or token has no access yet; accept its terms on its Hub page"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision or 'main'!r}; give --revision one of its branches, tags or commits"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        file = str(error.response.url).rpartition("/")[2]
        return f"has no {file} on the Hub; name a transformers checkpoint, or owner/name/subfolder for one in a folder"
    if isinstance(error, errors.DisabledRepoError):
        return "has been disabled on the Hub; use another copy of it"
    if isinstance(error, errors.RepositoryNotFoundError):
        private = "your token must have access" if get_token() else f"you are not logged in: {_LOG_IN}"
        return f"is not found, as a local path or on the Hub; check the name. If it is private, {private}"
    if status == 401:
        return f"needs a login, and the Hub found no valid token (401); {_LOG_IN}"
    if status == 403:
        return (
            "is forbidden to you (403); check your token's permissions, and any proxy or firewall on the way"
        )
    if status == 404:
        return "is not found, as a local path or on the Hub (404); check the name and any --revision"
    if status == 407:
        return "was not fetched: the proxy wants a login (407); put it in HTTPS_PROXY"
    if status == 429:
        return f"hit the Hub's rate limit (429); wait and try again, or for a higher limit {_LOG_IN}"
    if status in range(500, 600):
        return f"was not fetched: the Hub is down or overloaded ({status}); try again later"
    return f"was not fetched: the Hub answered with the status {status}; check the name and HF_ENDPOINT"


def _connection_problem(error: BaseException) -> str | None:
    """Why no answer came. The Hub's HTTP library differs between releases, so its errors are known by name."""
    from huggingface_hub import constants, errors

    kinds = {kind.__name__ for kind in type(error).__mro__}
    missing = isinstance(error, errors.LocalEntryNotFoundError)
    if isinstance(error, errors.OfflineModeIsEnabled) or (missing and constants.HF_HUB_OFFLINE):
        return "is not a local path or in the cache, and offline mode is on; unset HF_HUB_OFFLINE to fetch it"
    if "ProxyError" in kinds:
        return f"was not fetched: the proxy refused ({error}); check HTTPS_PROXY and NO_PROXY"
    if isinstance(error, errors.FileMetadataError):
        return "was not fetched: something other than the Hub answered; check HF_ENDPOINT and any proxy or firewall"
    if "TimeoutException" in kinds:
        return "was not fetched: the connection to the Hub timed out; try again, or raise HF_HUB_DOWNLOAD_TIMEOUT"
    if "TransportError" not in kinds:
        return None
    if "CERTIFICATE" in str(error):
        return "was not fetched: the Hub's certificate is not trusted; behind a proxy, name its own in SSL_CERT_FILE"
    proxied = any(os.environ.get(name) for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"))
    remedy = (
        "check the connection, and the proxy that HTTPS_PROXY names" if proxied else "check the connection"
    )
    return f"is not a local path or in the cache, and the Hub cannot be reached ({error}); {remedy}"
