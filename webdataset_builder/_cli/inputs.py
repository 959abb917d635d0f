"""Opens what the arguments name."""

from argparse import Namespace

from .._corpus import Corpus, open_corpus
from .._reader.reader import Reader
from .._storage.access import Access
from .arguments import given_options


def access_from(arguments: Namespace) -> Access:
    return Access(None, arguments.storage_options)


def open_input(arguments: Namespace, needs_splits: bool = True) -> Corpus:
    given, access = given_options(arguments), access_from(arguments)
    return open_corpus(arguments.shards, given, access, needs_splits)


def settled_reader(corpus: Corpus) -> Reader:
    """For the commands that infer no schema, but must still know what the options' names mean."""
    load = corpus.load
    return load.survey(corpus.splits) if load.has_open_names else load.reader
