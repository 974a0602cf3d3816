"""The one reader of GGUF headers agrees with the gguf package, and refuses what is no header."""

import struct
import subprocess

import pytest
from gguf import GGUFReader

from quantmill.errors import QuantmillError
from quantmill.formats import gguf_header
from quantmill.runtimes.llamacpp import gguf_files


def test_tensors_are_listed_as_the_gguf_package_does_without_a_process(engine, llama_gguf, tmp_path, monkeypatch):
    assert engine.tensor_types["Q4_K"].bytes_for(256) == 144
    monkeypatch.delattr(subprocess, "Popen")
    gguf_files.start_file(engine, llama_gguf, tmp_path / "new.gguf", {"blk.0.ffn_up.weight": "Q4_K"}, "Q4_K_S")
    for path in (llama_gguf, tmp_path / "new.gguf"):
        theirs = [(t.name, t.tensor_type.name, t.data_offset, t.n_bytes) for t in GGUFReader(path).tensors]
        assert [(t.name, t.kind, t.offset, t.size_bytes) for t in gguf_files.tensors(engine, path)] == theirs
    assert gguf_header.read(tmp_path / "new.gguf").metadata()["general.file_type"] == 14


def test_a_header_is_written_back_byte_for_byte(llama_gguf):
    assert llama_gguf.read_bytes().startswith(gguf_header.read(llama_gguf).to_bytes())


def test_a_file_that_is_no_whole_header_is_named(llama_gguf, tmp_path):
    whole, path = gguf_header.read(llama_gguf).to_bytes(), tmp_path / "bad.gguf"
    endless = struct.pack("<4sIQQ", b"GGUF", 3, 2**62, 2**62) + bytes(4096)
    for content in (b"<html>" * 20, endless, *(whole[:length] for length in range(0, len(whole) - 32, 397))):
        path.write_bytes(content)
        with pytest.raises(QuantmillError, match=r"bad\.gguf is not a GGUF, or its header is damaged"):
            gguf_header.read(path)


def test_a_type_that_the_engine_lacks_is_named(engine, llama_gguf, tmp_path):
    header = gguf_header.read(llama_gguf)
    header.tensors[0] = header.tensors[0]._replace(type_number=999)
    (tmp_path / "newer.gguf").write_bytes(header.to_bytes())
    with pytest.raises(QuantmillError, match=f"does not know the type of {header.tensors[0].name}; use a newer"):
        gguf_files.tensors(engine, tmp_path / "newer.gguf")
