"""A list of tensor types, or an importance matrix, is read as llama-quantize reads it or is refused with the cause."""

import pytest

from quantmill.config import config_file, expansion, type_lists
from quantmill.errors import QuantmillError
from quantmill.formats import imatrix

NAMES = ["output.weight", "blk.0.attn_output.weight", "blk.0.ffn_down.weight", "blk.1.ffn_down.weight"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_rule_that_matches_counts_however_the_list_was_typed(tmp_path, encoding):
    text = "# Mine\n\nblk\\.0\\.FFN_down = Q6_K  # the first\n\tffn_down=q4_k ^output=Q8_0\n"
    (path := tmp_path / "types.txt").write_text(text, encoding=encoding, newline="\r\n")
    assert type_lists.apply(type_lists.read(path), NAMES) == {NAMES[0]: "Q8_0", NAMES[2]: "Q6_K", NAMES[3]: "Q4_K"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing\n", "has no rules"),
        ("a=q8_0\nffn_down: Q6_K", 'line 2: "ffn_down:" is not a rule; write PATTERN=TYPE'),
        ("ffn_down=Q4_K_M", '"Q4_K_M" is not a tensor type; did you mean Q4_K'),
        ("*.ffn_down=Q4_K", "is not a regular expression"),
        ("a=q8_0\n" * 200_000, "more than the limit"),
        ("\x1b[32mblk\\.[0-3]\\.ffn_down=Q6_K", "line 1: .* has a character that no tensor's name"),
    ],
    ids=range(6),
)
def test_a_bad_list_is_refused(tmp_path, text, message):
    (tmp_path / "types.txt").write_text(text)
    with pytest.raises(QuantmillError, match=message):
        type_lists.read(tmp_path / "types.txt")


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", b"GGUF\3\0\0\0", bytes(64), b"\xff" * 4 + bytes(64)]
)
def test_a_file_that_is_no_matrix_is_refused(tmp_path, content):
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(QuantmillError, match="is not an importance matrix, or is cut short"):
        imatrix.read(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("models", "keys", "message"),
    [
        ("a", {"imatrix": "a.gguf", "calibration": False}, "takes the place of calibration"),
        ("a", {"tensor_types": "a.txt", "type": "bf16"}, "ignores tensor_types for bf16"),
        ("ab", {"imatrix": "a.gguf"}, "move the entry to that model's `variants`"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(models, keys, message):
    entry = {"method": "stock", "type": "Q4_0"} | keys
    with pytest.raises(QuantmillError, match=message):
        config_file.parse({"models": [f"org/{name}" for name in models], "variants": [entry]})


def test_a_list_can_need_the_calibration_that_its_type_does_not(here):
    (here / "a.txt").write_text("attn_v=Q5_K")
    entry = {"method": "stock", "type": "Q8_0", "tensor_types": "a.txt"}
    (variant,) = expansion.variants(config_file.parse({"models": ["org/a"], "variants": [entry]}))
    assert variant.maker.read_files(variant).calibration == "builtin-calibration"


def test_a_list_that_the_next_run_would_replace_is_refused(here):
    (listed := here / "results/catalog/types/a/tuned-4bpw.txt").parent.mkdir(parents=True)
    listed.write_text("attn_v=Q8_0")
    entry = {"method": "stock", "type": "Q4_0", "tensor_types": str(listed)}
    (variant,) = expansion.variants(config_file.parse({"models": ["org/a"], "variants": [entry]}))
    with pytest.raises(QuantmillError, match="copy it out of results/"):
        variant.maker.read_files(variant)
