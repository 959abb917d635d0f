"""Opens what the arguments name."""

from argparse import Namespace

from .._corpus import Corpus, open_corpus
from .._storage.access import Access
from .arguments import given_options


def access_from(arguments: Namespace) -> Access:
    return Access(None, arguments.storage_options)


def open_input(arguments: Namespace, needs_splits: bool = True) -> Corpus:
    given, access = given_options(arguments), access_from(arguments)
    return open_corpus(arguments.shards, given, access, arguments.config, needs_splits)
