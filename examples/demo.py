"""Convert a small chat model to mHC, serve it on loopback, stream one answer, and stop the server."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import torch
from openai_chat import stream_answer

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France, and what is it known for?"
TOOLS = Path(sys.executable).parent


def wait_until_ready(server: subprocess.Popen, port: int, log: Path) -> None:
    while server.poll() is None:
        try:
            urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
            return
        except OSError:
            time.sleep(0.5)
    sys.exit(f"{log.read_text()}\nThe server stopped with status {server.returncode}.")


def main(folder: Path) -> None:
    model, log = folder / "smollm2-mhc", folder / "server.log"
    if subprocess.run([TOOLS / "vllm-mhc", "convert", SOURCE, model]).returncode:
        sys.exit(1)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    flags = ["--plugin=mhc", "--host=127.0.0.1", f"--port={port}", "--max-model-len=2048"]
    if torch.cuda.is_available():
        flags.append("--gpu-memory-utilization=0.3")
    else:
        env["VLLM_MHC_CPU_HOST"] = "1"
        flags.append("--enforce-eager")  # compiling would take longer than all the rest

    print("Starting vllm serve", model.name, *flags, flush=True)
    with log.open("w") as output:
        server = subprocess.Popen([TOOLS / "vllm", "serve", model, *flags], env=env, stdout=output, stderr=output)
    try:
        wait_until_ready(server, port, log)
        print(*(line for line in log.read_text().splitlines() if "mHC backend" in line), sep="\n")
        print(f"\n> {QUESTION}")
        stream_answer(f"http://127.0.0.1:{port}/v1", QUESTION, max_tokens=96)
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="vllm-mhc-demo-") as temporary:
        main(Path(temporary))
