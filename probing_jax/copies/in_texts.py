"""Near-copies among texts, such as one template with different fillers."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from probing_jax.copies.families import Allowed, Ids, families
from probing_jax.copies.neighbours import nearest_neighbours

_COSINE = 0.55
_RAREST = 5  # A term counts as if it were in this many texts at least, so that a unique filler hides no template.
_WIDTH = 256  # Of the random projection in which neighbours are sought. Its cosines are off by about 0.06.
_MARGIN = 0.2
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Each character stands for a word.
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"
_PAIRS_AT_ONCE = 20_000


def similar_texts(texts: Sequence[str], allowed: Allowed) -> Ids:
    """Families of distinct texts that share most of their rarer words and pairs of words."""
    vectors = _tf_idf(texts)
    edges = nearest_neighbours(_projected(vectors), _COSINE - _MARGIN)
    cosines = np.zeros(len(edges.first))
    for start in range(0, len(cosines), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        cosines[part] = (vectors[edges.first[part]] * vectors[edges.second[part]]).sum(axis=1)
    return families(vectors, edges._replace(cosine=cosines), _COSINE, allowed)


def _tf_idf(texts: Sequence[str]) -> sparse.csr_array:
    """What nearly every text has, such as a shared prompt, counts for nothing."""
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.preprocessing import normalize

    terms = HashingVectorizer(token_pattern=_WORD, ngram_range=(1, 2), binary=True, norm=None, n_features=2**22)
    vectors = sparse.csr_array(terms.transform(texts), dtype=np.float32)
    holders = np.bincount(vectors.indices)[vectors.indices]
    vectors.data = np.log((len(texts) + 1) / np.maximum(holders, min(_RAREST, len(texts))), dtype=np.float32)
    return normalize(vectors)


def _projected(vectors: sparse.csr_array) -> np.ndarray:
    """A count sketch: each term is added, with a random sign, to four random columns."""
    rng = np.random.default_rng(0)
    terms, columns = np.unique(vectors.indices, return_inverse=True)
    signs = rng.choice(np.array([-0.5, 0.5], np.float32), 4 * len(terms))
    targets = rng.integers(_WIDTH, size=len(signs))
    projection = sparse.csr_array((signs, targets, 4 * np.arange(len(terms) + 1)), shape=(len(terms), _WIDTH))
    compact = sparse.csr_array((vectors.data, columns, vectors.indptr), shape=(vectors.shape[0], len(terms)))
    points = (compact @ projection).toarray()
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    # A text without words would be near every other, so it gets a direction of its own.
    empty = lengths[:, 0] == 0
    points[empty] = rng.normal(size=(empty.sum(), _WIDTH))
    return points / np.linalg.norm(points, axis=1, keepdims=True)
