"""For `--external_plugins`: saves a tiny policy, and replaces its samples with scripted ones."""

import itertools
import json
import sys

import tiny
from swift.infer_engine import TransformersEngine

tiny.save_policy("policy")
completions = {prompt: itertools.cycle(texts) for prompt, texts in json.load(sys.stdin).items()}
infer = TransformersEngine.infer


def infer_scripted(engine, requests, *args, **kwargs):
    responses = infer(engine, requests, *args, **kwargs)
    for request, response in zip(requests, responses, strict=True):
        text = next(completions[request.messages[-1]["content"]])
        [choice] = response.choices
        choice.message.content, choice.token_ids = text, engine.tokenizer.encode(text)
    return responses


TransformersEngine.infer = infer_scripted
