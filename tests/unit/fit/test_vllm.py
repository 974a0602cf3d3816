import pytest

from quantmill.config.expansion import Scheme
from quantmill.fit import vllm

ATTENTION = [f"self_attn.{part}_proj.weight" for part in "qkvo"]
DENSE = [*ATTENTION, *(f"mlp.{part}_proj.weight" for part in ("gate", "up", "down"))]
EXPERTS = [*ATTENTION, "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
INT8 = {"method": "int8", "bits": 8, "granularity": "channel"}
FP8 = INT8 | {"method": "fp8", "activations": True}
GPTQ = {"method": "gptq"}


@pytest.mark.parametrize(
    ("settings", "layers", "others", "advice"),
    [
        (INT8, DENSE, {}, None),
        (INT8, EXPERTS, {}, None),
        (FP8, EXPERTS, {}, None),
        (FP8 | {"granularity": "tensor", "activations": False}, DENSE, {}, None),
        (INT8 | {"granularity": "tensor", "activations": True}, DENSE, {}, None),
        (GPTQ | {"symmetric": False}, DENSE, {"mlp.down_proj.weight": "BF16"}, None),
        (GPTQ, DENSE, {"lm_head.weight": "INT8"}, None),
        (INT8 | {"granularity": "tensor"}, DENSE, {}, "granularity: channel"),
        (INT8 | {"granularity": "tensor", "activations": True}, EXPERTS, {}, "granularity: channel"),
        (FP8 | {"granularity": "tensor"}, EXPERTS, {}, "granularity: channel"),
        (FP8 | {"activations": False}, EXPERTS, {}, "activations: true"),
        (INT8 | {"symmetric": False, "activations": True}, DENSE, {}, "symmetric: true"),
        ({"method": "rtn", "bits": 3, "symmetric": False}, DENSE, {}, "symmetric: true"),
        (GPTQ, DENSE, {"self_attn.v_proj.weight": "BF16"}, "q_proj and k_proj and v_proj"),
        (GPTQ, DENSE, {"mlp.up_proj.weight": "BF16"}, "gate_proj and up_proj"),
        (GPTQ, ATTENTION, {"mlp.experts.down_proj": "BF16"}, "use a GGUF method"),
        (GPTQ, DENSE, {"lm_head.weight": "INT4"}, "add `lm_head` to `keep`"),
    ],
)
def test_only_what_vllm_would_not_load_is_refused(settings, layers, others, advice):
    scheme = Scheme(**settings)
    kinds = dict.fromkeys(layers, f"{'FP' if scheme.method == 'fp8' else 'INT'}{scheme.bits}")
    kinds |= {"lm_head.weight": "BF16"} | others
    found = vllm.refusal(scheme, {f"model.{name}": kind for name, kind in kinds.items()}, has_experts=False)
    assert advice in found if advice else found is None
