"""All that we import from `datasets` beyond its top level. The contract test covers each name."""

from datasets import packaged_modules
from datasets.arrow_writer import TypedSequence
from datasets.builder import Key
from datasets.data_files import DataFilesDict, DataFilesList, sanitize_patterns
from datasets.exceptions import DatasetGenerationError
from datasets.features.features import (
    _FEATURE_TYPES as FEATURE_TYPES,
)
from datasets.features.features import (
    _ArrayXD as ArrayXD,
)
from datasets.features.features import (
    _visit as visit,
)
from datasets.features.features import (
    cast_to_python_objects,
    decode_nested_example,
    encode_nested_example,
    get_nested_type,
    require_decoding,
)
from datasets.fingerprint import Hasher
from datasets.formatting import get_formatter
from datasets.io import parquet
from datasets.iterable_dataset import (
    BufferShuffledExamplesIterable,
    FormattedExamplesIterable,
    RebatchedArrowExamplesIterable,
    SelectColumnsIterable,
)
from datasets.iterable_dataset import (
    _BaseExamplesIterable as BaseExamplesIterable,
)
from datasets.table import cast_array_to_feature
from datasets.utils.file_utils import hash_url_to_filename

__all__ = [
    "FEATURE_TYPES",
    "ArrayXD",
    "BaseExamplesIterable",
    "BufferShuffledExamplesIterable",
    "DataFilesDict",
    "DataFilesList",
    "DatasetGenerationError",
    "FormattedExamplesIterable",
    "Hasher",
    "Key",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "TypedSequence",
    "cast_array_to_feature",
    "cast_to_python_objects",
    "decode_nested_example",
    "encode_nested_example",
    "get_formatter",
    "get_nested_type",
    "hash_url_to_filename",
    "packaged_modules",
    "parquet",
    "require_decoding",
    "sanitize_patterns",
    "torchcodec_audio_decoder",
    "visit",
]


def torchcodec_audio_decoder() -> type:
    """Imported late, because it imports torch."""
    from datasets.features._torchcodec import AudioDecoder

    decoder: type = AudioDecoder
    return decoder
