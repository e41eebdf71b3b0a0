"""The parts of vLLM that OpenRLHF's rollouts use, with a scripted policy in place of the engine."""

from types import SimpleNamespace

__version__ = "0.33.0"

SamplingParams = AsyncEngineArgs = SimpleNamespace


class AsyncLLMEngine:
    output_processor = SimpleNamespace(get_num_unfinished_requests=lambda: 0)

    @classmethod
    def from_engine_args(cls, args):
        engine = cls()
        engine.script, engine.tokenizer = args.script, args.tokenizer
        return engine

    async def is_sleeping(self):
        return False

    async def generate(self, prompt, params, request_id):
        text = self.tokenizer.decode(prompt["prompt_token_ids"])
        completions = next(texts for needle, texts in self.script.items() if needle in text)
        ids = self.tokenizer.encode(completions.pop(0) + "<|im_end|>")
        output = SimpleNamespace(token_ids=ids, finish_reason="stop", logprobs=None)
        yield SimpleNamespace(outputs=[output])
