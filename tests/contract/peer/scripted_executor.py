"""A vLLM executor that gets its output from the test process instead of running a model.

Everything else is the real server: validation, the chat template, the tokenizer, the scheduler,
grammars, and the reasoning and tool parsers. `tests/contract/vllm.py` is the other end.
"""

import dataclasses
import os
from concurrent.futures import Future
from multiprocessing.connection import Client
from unittest import mock

import torch
from transformers import AutoTokenizer
from vllm.platforms.cpu import CpuPlatform
from vllm.v1 import kv_cache_interface
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

SAMPLING_PARAMETERS = "temperature", "top_p", "top_k", "presence_penalty", "max_tokens"

# vLLM imports this module before it checks its configuration. That check requires Triton for the
# CPU worker, which `ScriptedExecutor` replaces.
assume_triton = mock.patch("vllm.triton_utils.HAS_TRITON", True)
CpuPlatform.check_and_update_config = staticmethod(
    assume_triton(CpuPlatform.check_and_update_config)
)


def describe_kv_cache():
    """The worker's method that describes the KV cache, with its result for one attention layer."""
    shape = {"block_size": 16, "num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
    if hasattr(kv_cache_interface, "FullAttentionSpec"):  # 0.18 and 0.33
        return {"get_kv_cache_spec": {"layer": kv_cache_interface.FullAttentionSpec(**shape)}}
    layer = FullAttentionManager.layer_config(kv_cache_interface.AttentionSpec(**shape))
    return {"get_kv_cache_layer_configs": {"layer": layer}}


class ScriptedExecutor(Executor):
    def _init_executor(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.test_connection = Client(os.environ["SCRIPTED_EXECUTOR_SOCKET"])
        self.cache_config.block_size = 16
        self.rpc_results = {
            "get_supported_tasks": ("generate",),
            "get_supported_kv_cache_layouts": ["LBNHC"],
            **describe_kv_cache(),
            "determine_available_memory": 1 << 28,  # only counted, never allocated
        }
        self.pending_prefill_tokens, self.outputs = {}, {}

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if method == "compile_or_warm_up_model":
            return []
        result = (
            self.execute_step(*args) if method == "execute_model" else self.rpc_results.get(method)
        )
        if non_block:
            result, value = Future(), result
            result.set_result(value)
        return [result]

    def execute_step(self, scheduled):
        """Return each request's entire output in the step that completes its prefill."""
        for request in scheduled.scheduled_new_reqs:
            prompt = request.prompt_token_ids
            self.pending_prefill_tokens[request.req_id] = len(prompt) - request.num_computed_tokens
            self.outputs[request.req_id] = self.request_output(prompt, request.sampling_params)
        indexes, sampled = {}, []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            self.pending_prefill_tokens[request_id] -= count
            indexes[request_id] = len(sampled)
            sampled.append(
                self.outputs.pop(request_id) if self.pending_prefill_tokens[request_id] == 0 else []
            )
        fields = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
        legacy = {"req_id_to_index": indexes} if "req_id_to_index" in fields else {}
        return ModelRunnerOutput(req_ids=list(indexes), sampled_token_ids=sampled, **legacy)

    def request_output(self, prompt, params):
        sampling = {name: getattr(params, name) for name in SAMPLING_PARAMETERS}
        sampling["regex"] = params.structured_outputs and params.structured_outputs.regex
        # This executor replaces the sampler, so the script must enforce the budget.
        if (budget := getattr(params, "thinking_token_budget", None)) is not None:
            sampling["thinking_token_budget"] = budget
        tokens = self.tokenizer.convert_ids_to_tokens(prompt)
        self.test_connection.send((self.tokenizer.decode(prompt), tokens, sampling))
        text, is_truncated = self.test_connection.recv()
        output = self.tokenizer.encode(text, add_special_tokens=False)
        if is_truncated:  # left-pad the output so that it ends exactly at max_tokens
            filler = self.tokenizer.encode(" so", add_special_tokens=False)
            return filler * (params.max_tokens - len(output)) + output
        return [*output, self.tokenizer.eos_token_id]
