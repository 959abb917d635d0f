import shutil
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import datasets
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from huggingface_hub import close_session, constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

from tests.servers import Azure, Gcs, running, serve, serve_hub, serve_s3
from tests.support import ours
from webdataset_builder._storage.remote import transport


class Remote:
    """One kind of host. `server` is the one that sends the shards' bytes."""

    def __init__(self, front):
        self.front, self.server = front, getattr(front, "cdn", front)
        self.options = {"storage_options": getattr(front, "storage_options", None)}

    def put(self, *shards):
        """Gives the shards' URLs."""
        names = [f"org/repo/{number:03d}.tar" for number in range(len(shards))]
        (self.front.folder / "org/repo").mkdir(parents=True, exist_ok=True)
        for name, data in zip(names, shards, strict=True):
            (self.front.folder / name).write_bytes(data)
        if hasattr(self.front, "upload"):
            self.front.upload()
        return list(map(self.front.url, names))

    def load(self, urls, **options):
        return ours(urls, **{"streaming": True, **self.options, **options})


@pytest.fixture(scope="package")
def s3_server(tmp_path_factory):
    """Shared, because each new S3 client takes a while to build."""
    with serve_s3(tmp_path_factory.mktemp("bucket")) as server:
        yield server


@pytest.fixture
def s3(s3_server):
    shutil.rmtree(s3_server.folder / "org", ignore_errors=True)
    s3_server.script()
    s3_server.forget()
    return Remote(s3_server)


@pytest.fixture
def http(tmp_path):
    with serve(tmp_path) as server:
        yield Remote(server)


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path) as server:
        yield Remote(server)


@pytest.fixture
def gcs(tmp_path):
    with running(Gcs(tmp_path)) as server:
        yield Remote(server)


@pytest.fixture
def azure(tmp_path):
    with running(Azure(tmp_path)) as server:
        yield Remote(server)


@pytest.fixture(params=["http", "hub", "s3", "gcs", "azure"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which are recorded and not made."""
    recorded = []
    monkeypatch.setattr(transport, "pause", recorded.append)
    return recorded


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)


@pytest.fixture
def few_tries(monkeypatch, pauses):
    monkeypatch.setattr(datasets.config, "STREAMING_READ_MAX_RETRIES", 2)
    monkeypatch.setattr(datasets.config, "STREAMING_OPEN_MAX_RETRIES", 4)


@pytest.fixture(scope="package")
def tls(tmp_path_factory):
    """The files of a certificate for loopback, which nobody trusts, and of its key."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "A company's own authority")])
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    hosts = [x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName("localhost")]
    loopback = x509.SubjectAlternativeName(hosts)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    certificate = draft.add_extension(loopback, False).sign(key, hashes.SHA256())
    folder = tmp_path_factory.mktemp("tls")
    (folder / "certificate").write_bytes(certificate.public_bytes(Encoding.PEM))
    (folder / "key").write_bytes(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return str(folder / "certificate"), str(folder / "key")


@pytest.fixture
def new_hub_client():
    """The Hub's client reads the environment when it is made."""
    close_session()
    yield
    set_client_factory(default_client_factory)
