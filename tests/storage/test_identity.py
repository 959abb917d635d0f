"""One identity for a shard's content: what changes it, and what does not."""

import pytest

from webdataset_builder._storage.identity import address_of, name_in_shard_cache_v1
from webdataset_builder._storage.source import Stat

SAS = "sv=2024-11-04&sr=b&sp=r&st=2026&se=2027&spr=https&skoid=1&sktid=2&skt=3&ske=4&sks=b&skv=5"
AWS = "X-Amz-Algorithm=A&X-Amz-Credential=me%2F&X-Amz-Date=1&X-Amz-Expires=9&X-Amz-Signature=f"


@pytest.mark.parametrize(
    ("url", "address"),
    [
        (f"https://h/a.tar?{AWS}", "https://h/a.tar"),
        (f"https://h/a.tar?versionId=7&{AWS}&sp=train", "https://h/a.tar?versionId=7&sp=train"),
        (f"https://h/a.tar?{AWS.replace('Amz', 'Goog')}", "https://h/a.tar"),
        ("https://h/a.tar?AWSAccessKeyId=me&Expires=1&Signature=f", "https://h/a.tar"),
        ("https://h/a.tar?Policy=p&Signature=f&Key-Pair-Id=k&v=2", "https://h/a.tar?v=2"),
        (f"https://h/a.tar?{SAS}&sig=f&snapshot=1", "https://h/a.tar?snapshot=1"),
        ("ftp://me:pass@word@h/a@1.tar", "ftp://me@h/a@1.tar"),
        ("hf://datasets/org/repo@abc/a@1.tar", "hf://datasets/org/repo/a@1.tar"),
        ("hf://datasets/org/repo@refs/pr/3/a.tar", "hf://datasets/org/repo/a.tar"),
        ("hf://org/model@refs%2Fpr%2F3/a.tar", "hf://org/model/a.tar"),
    ],
)
def test_signatures_passwords_and_revisions_are_not_of_the_address(url, address):
    assert address_of(url) == address


@pytest.mark.parametrize(
    "url",
    [
        "https://h/a.tar?sp=train",
        "https://h/a.tar?policy=strict&expires=never&sig=1&x-amz-id=2",
        "https://h:8080/a@1.tar",
        "hf://datasets/org/repo/a@1.tar",
        "hf://buckets/org/bucket/a@1.tar",
        "abfss://container@account.dfs.core.windows.net/a.tar",
        "/local/a?.tar",
    ],
)
def test_all_else_is(url):
    assert address_of(url) == url


def test_names_of_version_1_are_known_only_where_they_were_sound():
    def name(url):
        return name_in_shard_cache_v1(url, Stat(10240, '"tag"'))

    assert name("https://me:pw@host/a.tar") == (
        "6ac7ab22269d0311d10b3efef9c538b9-d4d85bff85965272-10240"
    )
    assert name(f"https://host/a.tar?{AWS}")
    assert not any(map(name, ["https://host/a.tar?sp=train", "abfss://c@a/a.tar", "gs://b/a.tar"]))
