import pytest

from webdataset_builder._errors import public_url


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://user:p@ss@host/a.tar?Signature=x@y/z", "https://host/a.tar"),
        ("https://token@host/a.tar", "https://host/a.tar"),
        ("sftp://user:password@host/a.tar", "sftp://host/a.tar"),
        ("hf://datasets/org/name@main/a.tar", "hf://datasets/org/name@main/a.tar"),
        ("abfs://container@account/a.tar", "abfs://container@account/a.tar"),
        ("/data/what?.tar", "/data/what?.tar"),
    ],
)
def test_secrets_are_cut_from_urls(url, public):
    assert public_url(url) == public
