"""The real Hub client, with a transport that answers from memory."""

import importlib
import json
import time
from functools import partial

import huggingface_hub
import pytest

from manyheads.errors import ManyheadsError
from manyheads.files.config import read_adapter_config, read_config
from manyheads.files.hub import hub_error, hub_location

http = importlib.import_module(huggingface_hub.errors.HTTPError.__module__.partition(".")[0])
COMMIT = {"X-Repo-Commit": "a" * 40}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Give it a function from a request to a response."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    for name in ("hf_hub_download", "try_to_load_from_cache"):
        monkeypatch.setattr(
            huggingface_hub, name, partial(getattr(huggingface_hub, name), cache_dir=tmp_path)
        )

    def serve(answer):
        huggingface_hub.set_client_factory(lambda: http.Client(transport=http.MockTransport(answer)))

    yield serve
    huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)


def serving(files):
    def answer(request):
        name = request.url.path.partition("/resolve/")[2]
        if name not in files:
            return http.Response(404, headers=COMMIT | {"X-Error-Code": "EntryNotFound"})
        return http.Response(200, headers=COMMIT | {"ETag": '"1"'}, content=json.dumps(files[name]))

    return answer


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (404, {"X-Error-Code": "RepoNotFound"}, "not found.*check the name"),
        (401, {"X-Error-Code": "GatedRepo"}, "gated, and you are not logged in"),
        (
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            "no valid token.*hf auth login",
        ),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no revision 'step9'"),
        (404, {"X-Error-Code": "EntryNotFound"}, "has no config.json"),
        (404, {}, "not found.*--revision"),
        (403, {}, "forbidden"),
        (407, {}, "proxy wants a login"),
        (429, {}, "rate limit.*wait"),
        (503, {}, "down or overloaded.*later"),
        (200, {}, "something other than the Hub"),
    ],
)
def test_each_answer_of_the_hub_has_its_own_remedy(hub, status, headers, words):
    hub(lambda request: http.Response(status, headers=headers))
    with pytest.raises(ManyheadsError, match=words):
        read_config("owner/name", "step9")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (http.ProxyError("403 Forbidden"), "proxy refused.*HTTPS_PROXY"),
        (http.ConnectError("Name or service not known"), "cannot be reached"),
        (http.ConnectError("CERTIFICATE_VERIFY_FAILED"), "SSL_CERT_FILE"),
        (http.ConnectTimeout(""), "timed out"),
        (huggingface_hub.errors.OfflineModeIsEnabled(), "unset HF_HUB_OFFLINE"),
    ],
)
def test_so_has_each_way_of_getting_no_answer(hub, error, words):
    def fail(request):
        raise error

    hub(fail)
    with pytest.raises(ManyheadsError, match=words):
        read_config("owner/name")


def test_a_cause_is_found_inside_another_librarys_error():
    wrapped = OSError("cannot load")
    assert hub_error(wrapped, "owner/name") is None
    wrapped.__cause__ = http.ProxyError("no")
    assert "proxy" in str(hub_error(wrapped, "owner/name"))


def test_revisions_and_subfolders(hub, tmp_path, monkeypatch):
    hub(serving({"step9/text/encoder/config.json": {"n_head": 9}}))
    assert read_config("owner/name/text/encoder", "step9") == {"n_head": 9}
    with pytest.raises(ManyheadsError, match="local path"):
        read_config(tmp_path, "step9")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert hub_location("runs/first/model") == ("runs/first/model", "")


def test_an_adapter_is_known_offline_too(hub):
    def offline(request):
        raise huggingface_hub.errors.OfflineModeIsEnabled

    for answer in (serving({"main/adapter_config.json": {"r": 8}}), offline):
        hub(answer)
        assert read_adapter_config("owner/adapter") == {"r": 8}
    hub(serving({"main/adapter_config.json": {}, "main/config.json": {}}))
    assert read_adapter_config("owner/merged") is None
