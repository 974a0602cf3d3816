"""The command that `fit` prints, run with the real llama-server."""

import json
import re
import shlex
import socket
import subprocess

import pytest

from quantmill.config import hardware
from quantmill.fit import advice, memory
from quantmill.fit.anatomy import anatomy, gguf_sizes
from quantmill.fit.setup import Setup
from support import tiny

KINDS = {"gemma3_text": tiny.GEMMA | {"sliding_window": 64}, "qwen3_next": tiny.HYBRID}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_server_keeps_no_more_or_larger_checkpoints_than_are_allowed_for(engine, sizer, spm, bpe, tmp_path, kind):
    path = tiny.convert(engine, tiny.model(tmp_path / kind, bpe if kind == "qwen3_next" else spm, kind, **KINDS[kind]))
    outline, setup = sizer.from_gguf(path)[0], Setup(hardware.resolve("CPU", hardware.table()), 1024)
    model = anatomy(outline)
    words = shlex.split(advice.assess(model, advice.CandidateFile(kind, str(path), gguf_sizes(outline)), setup).command)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words[0], words[-1] = str(engine.layout.tools / "llama-server"), str(port)
    words[words.index("--ctx-checkpoints") + 1] = "3"  # This machine has room for the default number.
    found = None
    with subprocess.Popen([*words, "-t", "1", "-v"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        try:
            assert any(b"all slots are idle" in line for line in server.stdout)
            request = json.dumps({"prompt": list(range(10, 110)) * 9, "n_predict": 1}).encode()
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.sendall(b"POST /completion HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(request), request))
                for line in server.stdout:
                    found = re.search(rb"created context checkpoint \d+ of (\d+) .* size = ([\d.]+) MiB", line) or found
                    if b"stop processing" in line:
                        break
        finally:
            server.kill()
    assert int(found[1]) == 3
    assert 0.1 < float(found[2]) * 2**20 / memory.checkpoint_bytes(model, setup) < 1.05
