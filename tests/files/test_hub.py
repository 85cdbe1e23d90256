"""The real Hub client, with a transport that answers from memory."""

import importlib
import json
import time

import huggingface_hub
import pytest

from manyheads.errors import ManyheadsError
from manyheads.files.config import is_adapter, read_config
from manyheads.files.hub import hub_error
from manyheads.files.source import Source

http = importlib.import_module(huggingface_hub.errors.HTTPError.__module__.partition(".")[0])
COMMIT = {"X-Repo-Commit": "a" * 40}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Give it a function from a request to a response."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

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
        (404, {"X-Error-Code": "RepoNotFound"}, "not a local path.*Repository Not Found"),
        (401, {"X-Error-Code": "GatedRepo"}, "gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "Invalid credentials"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "Revision Not Found.*step9"),
        (404, {"X-Error-Code": "EntryNotFound"}, "Entry Not Found.*/config.json"),
        (403, {}, "Forbidden"),
        (429, {}, "Too Many Requests"),
        (503, {}, "503"),
    ],
)
def test_the_error_gives_the_hubs_answer(hub, status, headers, words):
    hub(lambda request: http.Response(status, headers=headers))
    with pytest.raises(ManyheadsError, match=words):
        read_config("owner/name", "step9")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (http.ProxyError("403 Forbidden"), "403 Forbidden"),
        (http.ConnectError("CERTIFICATE_VERIFY_FAILED"), "CERTIFICATE"),
        (http.ConnectTimeout(""), "ConnectTimeout"),
        (huggingface_hub.errors.OfflineModeIsEnabled(), "Offline"),
    ],
)
def test_the_error_says_why_no_answer_came(hub, error, words):
    def fail(request):
        raise error

    hub(fail)
    with pytest.raises(ManyheadsError, match=words):
        read_config("owner/name")


def test_a_cause_is_found_inside_another_librarys_error():
    wrapped = OSError("cannot load")
    assert hub_error(wrapped, "owner/name") is None
    wrapped.__cause__ = http.ProxyError("the proxy refused")
    assert "proxy" in str(hub_error(wrapped, "owner/name"))


def test_revisions_and_subfolders(hub, tmp_path, monkeypatch):
    hub(serving({"step9/text/encoder/config.json": {"n_head": 9}}))
    assert read_config("owner/name/text/encoder", "step9") == {"n_head": 9}
    with pytest.raises(ManyheadsError, match="local path"):
        read_config(tmp_path, "step9")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert Source("runs/first/model").location == "runs/first/model"


def test_an_adapter_is_known_offline_too(hub):
    def offline(request):
        raise huggingface_hub.errors.OfflineModeIsEnabled

    for answer in (serving({"main/adapter_config.json": {"base_model_name_or_path": "base"}}), offline):
        hub(answer)
        assert is_adapter(read_config("owner/adapter"))
    hub(serving({"main/adapter_config.json": {"base_model_name_or_path": "base"}, "main/config.json": {}}))
    assert not is_adapter(read_config("owner/merged"))
