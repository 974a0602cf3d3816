"""This module writes models that have a shape and no weights, which is enough to plan a run."""

import json

import numpy as np
from safetensors.numpy import save_file


def described(folder, layers, hidden):
    """Write all that planning reads of a Llama model of this size, and return its folder."""
    folder.mkdir()
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 7 * hidden // 2}
    sizes |= {"num_attention_heads": hidden // 128, "num_key_value_heads": 8, "vocab_size": 128256}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / "tokenizer.json").write_text("{}")
    save_file({"one": np.zeros(1)}, folder / "model.safetensors")
    return str(folder)
