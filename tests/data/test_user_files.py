import pytest

from probing_jax.data.user_files import decode
from probing_jax.errors import InputError

WESTERN = ["café “closed”…", "¿Qué? ¡Sí! €5", "# coding: utf-8\nnaïve™\n", "Größe,1\n" * 900]
OTHERS = [
    "",
    "é",
    "äöüß",
    "😀 ¯\\_(ツ)_/¯",
    "Ã©â€™ was garbled before",
    "text,label\n今天天气很好,0\n",
    "# coding: cp1252\né",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_and_odd_texts_are_decoded_exactly(encoding):
    for text in WESTERN + ([] if encoding == "cp1252" else OTHERS):
        assert decode(text.encode(encoding), "a")[0] == text


@pytest.mark.parametrize(
    "data", ["café é\n".encode() + b"\xe9", "text\n".encode("utf-16")[:-1], "Καλημέρα κόσμε".encode("cp1253"), b"a\x81"]
)
def test_damaged_or_foreign_bytes_are_refused(data):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode(data, "a")
