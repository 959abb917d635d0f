"""Opens what the arguments name."""

from argparse import Namespace

from .._corpus import Corpus, open_corpus
from .._storage.access import Access
from .._survey.survey import survey
from .arguments import given_options


def access_from(arguments: Namespace) -> Access:
    return Access(None, arguments.storage_options)


def open_input(arguments: Namespace, needs_splits: bool = True) -> Corpus:
    given, access = given_options(arguments), access_from(arguments)
    return open_corpus(arguments.shards, given, access, needs_splits)


def with_names_settled(corpus: Corpus) -> Corpus:
    """For the commands that infer no schema, but must still know what the options' names mean."""
    if not corpus.reader.has_open_names:
        return corpus
    return corpus._replace(reader=survey(corpus.reader, list(corpus.splits.values()))[0])
