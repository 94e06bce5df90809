"""OpenAI's and Cohere's clients against a worker. It runs in an environment of its own."""

import json
import sys

import cohere
import numpy as np
import openai
from cohere.core import ApiError

url, expected = sys.argv[1], json.loads(sys.argv[2])
texts = expected["texts"]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="visitor")


def refusal(call, **arguments):
    try:
        call(**arguments)
    except (openai.APIStatusError, ApiError) as error:
        return error
    raise AssertionError("it was not refused")


assert [model.id for model in client.models.list()] == ["embed", "rank", "see"]
assert client.models.retrieve("embed") == client.models.list().data[0]
assert type(refusal(client.models.retrieve, model="absent")) is openai.NotFoundError
for options in ({}, {"encoding_format": "float"}, {"dimensions": 16, "user": "someone"}):
    reply = client.embeddings.create(model="embed", input=texts, **options)
    np.testing.assert_allclose([x.embedding for x in reply.data], expected["embeddings"], atol=1e-6)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == expected["tokens"]
(single,) = client.embeddings.create(model="embed", input=texts[1]).data
np.testing.assert_allclose(single.embedding, expected["embeddings"][1], atol=1e-5)

embed = client.embeddings.create
error = refusal(embed, model="embed", input="a", dimensions=4)
assert (type(error), error.code) == (openai.BadRequestError, "INVALID_ARGUMENT")
error = refusal(embed, model="absent", input="a")
assert (type(error), error.code) == (openai.NotFoundError, "MODEL_NOT_FOUND")
error = refusal(client.with_options(api_key="guess").embeddings.create, model="embed", input="a")
assert (type(error), error.code) == (openai.AuthenticationError, "UNAUTHENTICATED")

for kind in (cohere.Client, cohere.ClientV2):
    rerank = kind(api_key="visitor", base_url=url).rerank
    (best,) = rerank(model="rank", query="refund", documents=texts, top_n=1).results
    assert best.index == np.argmax(expected["scores"])
    assert abs(best.relevance_score - max(expected["scores"])) < 1e-6
    assert type(refusal(rerank, model="absent", query="a", documents=texts)) is cohere.NotFoundError
