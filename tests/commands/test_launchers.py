"""The real launchers, and a script that never mentions the patches."""

import json
import socket
import sys

import pytest

from tests.processes import ROOT, run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, os, sys

def work(name):
    import triton

    states = {status.id: status.state for status in sys.modules["compat_patches"].status()}
    with open(os.path.join(sys.argv[1], name + ".state"), "w") as file:
        file.write(states["triton.device-guard"])

if __name__ == "__main__":
    if "RANK" in os.environ:
        work(os.environ["RANK"])
    else:
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.map(work, "01")
"""
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
ACCELERATE = (
    "-m accelerate.commands.accelerate_cli launch --multi_gpu --num_processes 2"
    " --main_process_ip 127.0.0.1 --main_process_port {port}"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("launcher", ["", TORCHRUN, ACCELERATE], ids=["spawn", "torchrun", "accelerate"])
def test_run_patches_every_worker(tmp_path, launcher):
    pytest.importorskip("triton")
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    arguments = launcher.format(port=free_port()).split()
    run_python("-m", "compat_patches", "run", "--", sys.executable, *arguments, script, tmp_path)
    assert {file.stem: file.read_text() for file in tmp_path.glob("*.state")} == {"0": "applied", "1": "applied"}


def test_a_notebook_that_already_has_transformers_and_a_model(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=ROOT)
    client = manager.client()

    def cell(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=600)
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(message["content"]["text"] for message in messages if message["msg_type"] == "stream")

    try:
        client.start_channels()
        client.wait_for_ready(120)
        cell(
            "import json, sys, torch, transformers\n"
            "config = transformers.LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1,"
            " num_attention_heads=2)\n"
            "model, tokens = transformers.LlamaForCausalLM(config), torch.tensor([[1, 2]])\n"
            "logits, upstreams = model(tokens).logits, model.model.rotary_emb.forward.__func__\n"
            "assert 'compat_patches' not in sys.modules"
        )
        assert cell("import compat_patches") == ""
        states = json.loads(cell("print(json.dumps({s.id: s.state for s in compat_patches.status()}))"))
        assert states["transformers.rotary-device"] == "applied" and "failed" not in states.values()
        cell("assert model.model.rotary_emb.forward.__func__ is not upstreams and model(tokens).logits.equal(logits)")
        cell("compat_patches.undo(); assert model.model.rotary_emb.forward.__func__ is upstreams")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
