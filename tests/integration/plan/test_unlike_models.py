"""One catalog holds models with variants of their own, static files and the publishers' recipes."""

import gguf
import pytest

from quantmill.config import config_file
from quantmill.errors import QuantmillError
from support.project import QuickProject, small_config


def test_each_model_gets_its_own_variants_and_only_the_calibration_that_they_need(tmp_path, llama, pytestconfig):
    static = [{"method": "stock", "type": "Q8_0"}, {"method": "stock", "type": "Q4_K_L", "calibration": False}]
    config = small_config(llama, [{"method": "stock", "type": "Q4_K_M"}], divergence=False)
    config["models"] = [{"source": str(llama), "name": "a"}, {"source": str(llama), "name": "b", "variants": static}]
    project = QuickProject(tmp_path, config | {"engine": {"path": pytestconfig.getoption("engine")}})
    planned = project.command("quantmill", "plan")
    assert {job for job in project.run() if job.startswith(("stock", "imatrix", "corpus"))} == {
        *("corpus/a/calibration", "imatrix/a/calibration", "stock/a/Q4_K_M"),
        *("stock/b/Q8_0", "stock/b/Q4_K_L"),
    }
    rows = project.rows
    assert [rows[name]["calibration"] for name in ("Q4_K_M", "Q8_0", "Q4_K_L")] == ["calibration", None, None]
    assert f"~{rows['Q4_K_L']['bpw']:.2f}" in planned
    plain, larger = (
        {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / rows[name]["path"]).tensors}
        for name in ("Q4_K_M", "Q4_K_L")
    )
    assert larger == plain | {"token_embd.weight": "Q8_0", "output.weight": "Q8_0"} != plain


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"method": "stock", "type": "IQ2_XS", "calibration": False}, r"\[0\]: IQ2_XS cannot be made without calibr"),
        ({"method": "tuned", "bpw": 4, "calibration": False}, r"\[0\]: tuned-4bpw cannot be made without calibration"),
        ({"method": "stock", "type": "Q4_0", "calibration": True}, r"\[0\].calibration: give the name of a corpus"),
        ({"method": "stock", "type": "Q4KL"}, r"\[0\].type: .* did you mean Q4_K_L"),
        ({"method": "stock", "tpye": "Q4_0"}, r"\[0\].tpye: unknown key; did you mean type"),
    ],
)
def test_a_fault_in_a_models_own_variants_is_named_by_its_place(entry, message):
    with pytest.raises(QuantmillError, match=r"models\[0\].variants" + message):
        config_file.parse({"models": [{"source": "org/model", "variants": [entry]}]})
