"""Embeddings from OpenAI's API, or a server that speaks it."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from extract.embedder import CheckedInputs, OnProgress, Vectors, refuse_empty
from extract.prefix_tree import in_rows
from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.extraction import PLACEHOLDER, Extraction, Output
from probing_jax.activations.inputs import Input
from probing_jax.errors import InputError
from probing_jax.models.api_info import MAX_INPUT_TOKENS, api_base_url, room_for_text

MAX_INPUTS, MAX_REQUEST_TOKENS = 2048, 300_000  # tokens are counted as bytes
RETRIES = 8  # the client backs off on 429, 5xx and lost connections, and heeds Retry-After


class EmbeddingApi:
    """An `Embedder` with one layer. The key is read from $OPENAI_API_KEY and goes only into requests."""

    method = "api"

    def __init__(self, model: str, settings: Extraction) -> None:
        try:
            import openai
        except ImportError:
            raise InputError(f"{model} needs the OpenAI client: pip install '.[openai]'.") from None
        if not (key := os.environ.get("OPENAI_API_KEY", "").strip()):
            raise InputError(f"{model} needs an API key. Set the environment variable OPENAI_API_KEY.")
        self._model = model
        self._before, self._after = settings.template.split(PLACEHOLDER)
        self._room = room_for_text(settings)
        self._kept = slice(self._room) if settings.truncate == "end" else slice(-self._room, None)
        self.client = openai.OpenAI(api_key=key, base_url=api_base_url(settings), max_retries=RETRIES)
        self._first: dict[str, np.ndarray] = {}
        self._width = 0

    def start(self, inputs: Sequence[Input], outputs: Sequence[Output]) -> CheckedInputs:
        """Conversations and spans were refused before the cache was asked."""
        rows_by_input: dict[str, list[int]] = {}
        for each in inputs:
            if not (prompt := self._prompt(each)):
                raise refuse_empty(each)
            rows_by_input.setdefault(prompt, []).extend(each.rows[0])
        return CheckedInputs(inputs, list(rows_by_input.values()))

    def describe(self, output: Output, first: Input) -> dict[str, Any]:
        if not self._width:  # only a reply tells it
            prompt = self._prompt(first)
            self._first = {prompt: self._request([prompt])[0]}
            self._width = len(self._first[prompt])
        return {"layers": [0], "depth": 1, "width": self._width, "dtype": "float32", "max_length": MAX_INPUT_TOKENS}

    def read(
        self, inputs: Sequence[Input], outputs: Sequence[Output], progress: OnProgress
    ) -> tuple[Vectors, list[bool]]:
        prompts = list(map(self._prompt, inputs))
        known = dict(self._first)
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in known]
        for rows in in_rows([len(prompt.encode()) for prompt in new], MAX_REQUEST_TOKENS, MAX_INPUTS):
            batch = [new[row] for row in rows]
            known.update(zip(batch, self._request(batch), strict=True))
            progress(len(batch))
        vectors = np.stack([known[prompt] for prompt in prompts])[None]
        return dict.fromkeys(outputs, vectors), [len(str(each.text).encode()) > self._room for each in inputs]

    def _prompt(self, given: Input) -> str:
        return self._before + str(given.text).encode()[self._kept].decode(errors="ignore") + self._after

    def _request(self, inputs: list[str]) -> np.ndarray:
        import openai

        try:
            reply = self.client.embeddings.create(model=self._model.removeprefix(API_PREFIX), input=inputs)
            items = sorted(reply.data, key=lambda item: item.index)
            vectors = np.array([item.embedding for item in items], np.float32)
            if [item.index for item in items] != list(range(len(inputs))) or vectors.ndim != 2:
                raise ValueError(f"the reply does not hold one vector for each of {len(inputs)} inputs")
            if self._width not in (0, vectors.shape[1]):
                raise ValueError(f"the width changed from {self._width} to {vectors.shape[1]}")
        except openai.AuthenticationError:
            raise InputError(f"The server of {self._model} refused the API key. Check OPENAI_API_KEY.") from None
        except (openai.OpenAIError, ValueError, TypeError, AttributeError) as error:
            reason = str(error).replace(self.client.api_key, "[key]")  # some servers quote the request
            raise InputError(
                f"The request to {self._model} failed: {reason[:300]}. Check the model's name, api_base_url "
                "(--api_base_url) and your quota. Finished work is kept, and the same command resumes from it."
            ) from None
        return vectors
