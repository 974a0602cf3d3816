"""The speed of a source build over that of the default engine, on one file and on the CPU.

python -m benchmarks.engines GGUF LLAMA_CPP_SOURCE
"""

import argparse
import os
from pathlib import Path

from quantmill.config.engine import EngineSettings
from quantmill.config.evaluation import SpeedSettings
from quantmill.evaluate import sweep
from quantmill.records.results import EngineRequest, Speed
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import Engine


def measure(model: Path, source: str | None) -> Speed:
    config = EngineSettings.model_validate({"source": source, "cuda": False})
    settings = SpeedSettings.model_validate({"prompt": 256, "generate": 32})
    engine = Engine(EngineRequest(config=config, identity=provision.local_identity(config)), os.cpu_count() or 1)
    return sweep.measure(engine, model, settings).runs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("source")
    arguments = parser.parse_args()
    default, built = measure(arguments.gguf, None), measure(arguments.gguf, arguments.source)
    for timed in (default, built):
        print(f"{timed.engine.version}: prefill {timed.prefill_tps:.1f} t/s, decode {timed.decode_tps:.1f} t/s")
    prefill, decode = built.prefill_tps / default.prefill_tps, built.decode_tps / default.decode_tps
    print(f"built over default: prefill {prefill:.1f}, decode {decode:.1f}, on {built.hardware.describe()}")


if __name__ == "__main__":
    main()
