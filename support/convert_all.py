"""`python -m support.convert_all CONVERTER TOKENIZER FOLDER NAME...` saves and converts each named architecture.

One process does them all, as importing torch takes longer than a conversion. The files have no tokenizer.
"""

import json
import runpy
import shutil
import sys
from functools import cache
from pathlib import Path

import torch
import transformers

from support.architectures import CONFIGS


@cache
def _loaded(script):
    sys.path.insert(0, str(Path(script).parent))
    return runpy.run_path(script)


def _no_vocabulary(model):
    model._set_vocab_none()
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def convert(script, source, *options):
    """Convert a model's folder to the file model.gguf in it, without a tokenizer, and return that file."""
    converter, architecture = _loaded(script), json.loads((source / "config.json").read_text())["architectures"][0]
    find = converter.get("get_model_class") or converter["ModelBase"].from_model_architecture
    find(architecture).set_vocab = _no_vocabulary
    sys.argv = [script, str(source), "--outfile", str(source / "model.gguf"), "--outtype", "bf16", *options]
    converter["main"]()
    return source / "model.gguf"


if __name__ == "__main__":
    script, tokenizer, folder, *names = sys.argv[1:]
    for name in names:
        fields, source = dict(CONFIGS[name]), Path(folder, name)
        config = transformers.AutoConfig.for_model(fields.pop("model_type"), pad_token_id=0, **fields)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
        saved = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(saved | fields))
        shutil.copy(Path(tokenizer, "tokenizer.model"), source)  # Gemma's converter cuts the embeddings to it.
        convert(script, source)
