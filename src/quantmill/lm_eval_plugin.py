"""Importing this module gives lm-eval the model `quantmill`. envs/quantmill-lm-eval.pth does so for lm-eval's CLI."""

import lm_eval.models  # noqa: F401  lm-eval lists its own models only while its registry is empty.
from lm_eval.api.registry import model_registry

model_registry.register("quantmill", target="quantmill.evaluate.tasks.standalone:Standalone")
