import json

import pytest

from outgrow.llm.data.sequences import Encoder
from outgrow.llm.options import DataOptions
from tests.support import tiny


@pytest.fixture
def remarks():
    return []


@pytest.fixture
def read(tmp_path, remarks):
    """Writes bytes, text or a list of JSON rows to a file, and returns its sequences."""

    def read(content, name="data.jsonl", seq_len=128, tokenizer=None, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        encoder = Encoder(tokenizer or default, len(tokenizer or default), seq_len)
        return list(encoder.sequences(tmp_path / name, DataOptions(**options), remarks.append))

    default = tiny.tokenizer()
    return read
