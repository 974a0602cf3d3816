"""This script multiplies on each GPU that torch finds, and prints what happened. It also runs in vLLM's Python."""

import json
import warnings


def main() -> None:
    import torch

    reached, error = 0, None
    with warnings.catch_warnings(record=True) as said:  # torch only warns of a driver that is too old.
        warnings.simplefilter("always")
        try:
            for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
                ones = torch.ones(8, 8, device=f"cuda:{index}")
                reached += (ones @ ones).mean().item() == 8
        except RuntimeError as failure:
            error = str(failure)
    error = error or next((str(warning.message) for warning in said), None)
    print(json.dumps({"version": torch.__version__, "cuda": torch.version.cuda, "reached": reached, "error": error}))


if __name__ == "__main__":
    main()
