"""Write a model directory with no weights, whose prompts have the form of Qwen3.5's.

The vocabulary and the configuration are SmolLM2's. Qwen's markers become single tokens, as they are
in Qwen's own vocabulary, and the chat template is Qwen3.5's as trl ships it.
"""

import json
import sys
from importlib.metadata import distribution
from pathlib import Path

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_LENGTH = 32768

output_directory = Path(sys.argv[1])
template = distribution("trl").locate_file("trl/chat_templates/qwen3_5_think.jinja").read_text()
tokenizer = AutoTokenizer.from_pretrained(
    BASE_MODEL, chat_template=template, model_max_length=CONTEXT_LENGTH
)
for tag in "think", "tool_call", "tool_response":
    tokenizer.add_tokens([f"<{tag}>", f"</{tag}>"])
tokenizer.save_pretrained(output_directory)

base_config = json.loads(Path(hf_hub_download(BASE_MODEL, "config.json")).read_text())
overrides = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT_LENGTH}
(output_directory / "config.json").write_text(json.dumps(base_config | overrides))
