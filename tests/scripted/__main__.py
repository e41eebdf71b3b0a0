"""Run a scripted model server until SIGTERM or Ctrl-C. Prints its URL once it listens."""

import argparse
import signal

from tests.scripted import DIALECTS, Model, Scripted
from tests.scripted.server import FAULTS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.scripted", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--dialect", choices=DIALECTS, default=DIALECTS[0])
    parser.add_argument("--model", action="append", help="a served name; repeatable")
    parser.add_argument("--root", default=Model.root)
    parser.add_argument("--max-model-len", type=int, default=Model.max_model_len)
    parser.add_argument("--api-key")
    parser.add_argument("--delay", type=float, default=0, help="seconds added to every call")
    parser.add_argument("--no-record", dest="record", action="store_false", help="keep no requests")
    parser.add_argument("--fault", choices=FAULTS, help="fault to inject into every call")
    options = vars(parser.parse_args())
    root, max_model_len = options.pop("root"), options.pop("max_model_len")
    models = [Model(name, root, max_model_len) for name in options.pop("model") or [Model.id]]

    stop_signals = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    with Scripted(models=models, **options) as model:
        print(model.url, flush=True)
        signal.sigwait(stop_signals)


main()
