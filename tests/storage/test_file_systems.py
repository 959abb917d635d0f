"""What is particular to each cloud, and to the file systems that have no transport of their own."""

import io
import zipfile

import aiohttp
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.servers import Fault, Server, running
from tests.support import image_bytes, keys, ours, tar_bytes
from webdataset_builder import ShardError
from webdataset_builder._errors import AccessError, TransferError
from webdataset_builder._files.patterns import find_files
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.storage import Storage

pytestmark = pytest.mark.usefixtures("pauses")

KEYS = [f"{number:02d}" for number in range(30)]
SHARD = tar_bytes((f"{key}.bin", key.encode() * 200_000) for key in KEYS)


def s3_error(status, code):
    return Fault(status, body=f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())


def test_s3_gets_the_additional_arguments_that_a_read_takes(s3):
    additional = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"}
    options = s3.front.storage_options | {"s3_additional_kwargs": additional}
    assert Storage(Access(storage_options=options)).source(*s3.put(b"data")).read(0, 4).size == 4
    (request,) = s3.server.requests
    assert request.headers["x-amz-server-side-encryption-customer-algorithm"] == "AES256"
    assert request.headers["x-amz-server-side-encryption-customer-key"]


def test_s3_times_out_with_400(s3):
    source = Storage(Access(storage_options=s3.front.storage_options)).source(*s3.put(b"data"))
    left = s3.server.script(*[s3_error(400, "RequestTimeout")] * 2)
    assert source.read(0, None).tobytes() == b"data"
    assert not left


def test_s3_names_expired_credentials(s3, pauses):
    s3.server.faults = lambda request: s3_error(400, "ExpiredToken")
    with pytest.raises(AccessError, match=r"000\.tar.*ExpiredToken.*Renew"):
        s3.load(s3.put(b"data"))
    assert not pauses


def source_on(remote, url):
    return Storage(Access(storage_options=remote.options["storage_options"] or {})).source(url)


def test_s3_names_an_expired_login_at_once(s3, pauses, tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text("[profile old]\ncredential_process = false\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    options = {"endpoint_url": s3.front.origin, "profile": "old"}
    with pytest.raises(AccessError, match=r"000\.tar.*retrieving credentials.*Log in"):
        s3.load(s3.put(b"data"), storage_options=options)
    assert not pauses


def test_s3_gets_the_config_kwargs_of_fsspecs_configuration(s3, monkeypatch):
    configured = {"config_kwargs": {"user_agent_extra": "configured"}}
    monkeypatch.setitem(fsspec.config.conf, "s3", configured)
    source_on(s3, *s3.put(b"data")).stat()
    assert s3.server.requests[0].headers["User-Agent"].endswith("configured")


@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_a_bad_certificate_is_reported_at_once(request, tmp_path, tls, pauses, cloud):
    remote = request.getfixturevalue(cloud)
    server = Server(tmp_path)
    server.use_tls(*tls)
    options = {
        name: value.replace(remote.front.origin, server.origin)
        for name, value in remote.front.storage_options.items()
    }
    with running(server), pytest.raises(TransferError, match=r"a\.tar.*certificate"):
        Storage(Access(storage_options=options)).source(remote.front.url("a.tar")).stat()
    assert not pauses


def test_gcs_takes_an_edit_of_metadata_for_no_change(gcs):
    source = source_on(gcs, *gcs.put(b"data"))
    assert bytes(source.read(0, 2)) == b"da"
    gcs.server.metageneration += 1
    assert bytes(source.read(2, 4)) == b"ta"


def test_gcs_gets_the_token_and_the_project_that_pays(gcs):
    from google.oauth2.credentials import Credentials

    gcs.options["storage_options"] |= {"token": Credentials("dummy"), "requester_pays": "mine"}
    source_on(gcs, *gcs.put(b"data")).stat()
    (request,) = gcs.server.requests
    assert request.headers["Authorization"] == "Bearer dummy"
    assert request.query == "alt=media&userProject=mine"


def test_azure_names_a_wrong_key_at_once(azure, pauses):
    azure.server.KEY = b"renewed"
    with pytest.raises(AccessError, match=r"000\.tar.*403.*AuthenticationFailed"):
        source_on(azure, *azure.put(b"data")).stat()
    assert not pauses


class HttpError(Exception):
    """As in gcsfs."""

    def __init__(self, code):
        self.code = code


class Flaky(MemoryFileSystem):
    """Each file that it opens fails with `error` after 3 MB."""

    protocol = "flaky"
    error = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky:/"))

    def _open(self, path, *args, **kwargs):
        file, error = io.BytesIO(self.store[path].getvalue()), self.error
        reads = iter(range(3))

        class File(io.BufferedReader):
            def read(self, size):
                if next(reads, None) is None:
                    raise error
                return super().read(size)

        return File(file)


@pytest.fixture
def flaky():
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    fsspec.filesystem("memory").pipe("/flaky/a.tar", SHARD)
    yield "flaky://flaky/a.tar"
    fsspec.filesystem("memory").rm("/flaky/a.tar")


@pytest.mark.parametrize(
    "error",
    [aiohttp.ClientPayloadError(), HttpError(503), EOFError(), ConnectionResetError()],
    ids=lambda error: type(error).__name__,
)
def test_another_file_system_resumes(flaky, monkeypatch, streaming, error):
    monkeypatch.setattr(Flaky, "error", error)
    assert keys(ours(flaky, streaming=streaming)) == KEYS


@pytest.mark.parametrize("error", [HttpError(403), TypeError("a wrong option")], ids=repr)
def test_another_file_system_fails_at_once_where_a_retry_is_useless(
    flaky, monkeypatch, pauses, error
):
    monkeypatch.setattr(Flaky, "error", error)
    with pytest.raises((ShardError, TypeError), match=r"HTTP 403|a wrong option"):
        list(ours(flaky, streaming=True))
    assert not pauses


@pytest.mark.parametrize("fault", [Fault(cut=1), Fault(503), Fault(0)], ids=["cut", "503", "none"])
def test_a_shard_in_a_zip_on_a_web_server_resumes(http, fault):
    with zipfile.ZipFile(http.server.folder / "a.zip", "w") as archive:
        archive.writestr("a.tar", SHARD)
    source = Storage(Access()).source(f"zip://a.tar::{http.server.url('a.zip')}")
    assert source.read(0, None).tobytes() == SHARD
    for healthy in range(len(http.server.requests)):
        http.server.script(*[Fault()] * healthy, *[fault] * 4)
        assert source.read(7_000_000, None).tobytes() == SHARD[7_000_000:]


def test_azure_keeps_the_container_and_the_account_of_a_url(azure, streaming):
    azure.put(tar_bytes({"a.txt": b"text"}))
    url = "abfss://container@account.dfs.core.windows.net/org/repo/000.tar"
    assert [row["__url__"] for row in azure.load(url, streaming=streaming)] == [url]


@pytest.mark.parametrize("cloud", ["gcs", "azure"])
def test_references_fetch_their_members_and_notice_a_new_version(request, cloud):
    remote, png = request.getfixturevalue(cloud), image_bytes()
    members = {"a.bin": bytes(3_000_000), "a.png": png, "b.bin": bytes(3_000_000), "b.png": png}
    urls = remote.put(tar_bytes(members))
    dataset = remote.load(urls, streaming=False, media="reference", columns=["png"])
    remote.server.forget()
    assert dataset[1]["png"].size == (12, 8)
    assert remote.server.bytes_sent == 512 + len(png)
    remote.put(tar_bytes(members))
    with pytest.raises(ShardError, match="changed"):
        dataset[0]


@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_a_listing_shows_files_that_came_after_the_last_one(request, cloud):
    remote = request.getfixturevalue(cloud)
    storage = Storage(Access(storage_options=remote.options["storage_options"]))
    folder = remote.put(b"data")[0].rpartition("/")[0]
    assert "000.tar" in storage.names_in(folder)
    for name, is_found in {
        "a.idx": lambda: "a.idx" in storage.names_in(folder),
        f"{cloud}.jsonl": lambda: find_files([f"{folder}/*.jsonl"], storage.access),
    }.items():
        (remote.front.folder / "org/repo" / name).write_text("text")
        remote.put(b"data")
        assert is_found()
