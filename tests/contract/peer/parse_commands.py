"""Parse a JSON list of `vllm serve` command lines from standard input, and print the results."""

import dataclasses
import json
import sys
import typing

from vllm.config import SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
parsed = [parser.parse_args(command[1:]) for command in json.load(sys.stdin)]
for arguments in parsed:
    serve.validate(arguments)
    # vLLM checks these values only when it loads the model.
    assert arguments.quantization in (None, *QUANTIZATION_METHODS), arguments.quantization
    if config := arguments.speculative_config:
        assert set(config) <= {field.name for field in dataclasses.fields(SpeculativeConfig)}, (
            config
        )
        assert config["method"] in typing.get_args(SpeculativeMethod), config
print(json.dumps([vars(arguments) for arguments in parsed], default=str))
