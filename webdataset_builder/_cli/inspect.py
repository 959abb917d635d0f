"""`inspect`: what some shards hold, and how to load them."""

import posixpath
from argparse import Namespace

from .._columns.types import Schema
from .._corpus import Corpus
from .._errors import public_url
from .._reader.reader import Reader
from .call import call_lines, patterns_for
from .census import Census, combined, take_census
from .fields import field_facts, field_lines, find_examples
from .inputs import open_input
from .preview import draw_preview
from .problems import problem_facts, problem_lines
from .terminal import Result, counted, size_text, table


def run(arguments: Namespace) -> Result:
    if arguments.card and (arguments.filters or arguments.join):
        raise ValueError(
            "A card describes the shards as they are, so --card takes no --filter or --join. "
            "Write the subset with `convert` first."
        )
    if arguments.card:
        arguments.infer_samples = "all"
    corpus = open_input(arguments)
    reader = corpus.load.survey(corpus.splits)
    schema = reader.plan.schema
    if arguments.preview:
        draw_preview(reader, corpus.shards, schema, arguments.preview)
    by_split = {
        split: take_census(reader, shards, must_be_exact=arguments.card)
        for split, shards in corpus.splits.items()
    }
    if arguments.card:
        return _card(corpus, schema, by_split)
    return _summary(arguments, corpus, reader, by_split)


def _card(corpus: Corpus, schema: Schema, by_split: dict[str, Census]) -> Result:
    from .._hf.exports import card_yaml

    for census in by_split.values():
        if census.problems:
            raise census.problems[0]
    folder = _place_of_card(corpus)
    storage = corpus.load.storage
    paths = {s: patterns_for(shards, storage, f"{folder}/") for s, shards in corpus.splits.items()}
    counts = {split: census.samples for split, census in by_split.items()}
    sizes = {split: census.size for split, census in by_split.items()}
    card = card_yaml(schema, corpus.load.options, paths, counts, sizes).rstrip()
    return Result({"card": card}, card.split("\n"))


def _place_of_card(corpus: Corpus) -> str:
    """The dataset's folder, or else the innermost one that holds all the shards."""
    urls = [public_url(shard.url) for shard in corpus.shards]
    if corpus.home:  # Taken from a shard's URL, which on the Hub also names a commit.
        return "/".join(urls[0].split("/")[: corpus.home.folder.count("/") + 1])
    folder = posixpath.dirname(urls[0])
    while "/" in folder.rstrip("/") and not all(url.startswith(f"{folder}/") for url in urls):
        folder = posixpath.dirname(folder)
    return folder.rstrip("/")


def _summary(
    arguments: Namespace, corpus: Corpus, reader: Reader, by_split: dict[str, Census]
) -> Result:
    total = combined(by_split.values())
    fields = field_facts(reader.plan.schema, total)
    examples = find_examples(reader, corpus.shards)
    call = call_lines(arguments, corpus)
    facts = {
        **_counts(total),
        "splits": {split: _counts(census) for split, census in by_split.items()},
        "fields": fields,
        "examples": examples,
        "call": "\n".join(call),
        "problems": problem_facts(total.problems, arguments),
    }
    lines = [", ".join(_amounts(total)), ""]
    if list(by_split) != ["train"]:
        lines += [*table([(split, *_amounts(census)) for split, census in by_split.items()]), ""]
    lines += [*field_lines(fields, examples), "", *call]
    if total.problems:
        lines += ["", *problem_lines(total.problems, arguments)]
    return Result(facts, lines, is_clean=not total.problems)


def _counts(census: Census) -> dict[str, int]:
    return {name: getattr(census, name) for name in ("shards", "size", "samples", "is_estimate")}


def _amounts(census: Census) -> list[str]:
    samples = counted(census.samples, "sample")
    samples = f"about {samples} (an estimate)" if census.is_estimate else samples
    return [counted(census.shards, "shard"), size_text(census.size), samples]
