"""What the package costs before it serves: registration, kernel warm-up, `--help` and `convert`."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

TOOL = Path(sys.executable).with_name("vllm-mhc")
SHARD_ROWS, HIDDEN = 1 << 16, 2048  # 256 MiB in fp16


def inside_python(setup, statement, **env):
    code = f"import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | env).split()[-1])


def run(*command):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def write_model(folder, shards):
    """As much of a Llama as `convert` looks at, with a layer in each shard."""
    folder.mkdir()
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": HIDDEN}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": shards}))
    row, big, weight_map = np.ones(HIDDEN, "f2"), np.ones((SHARD_ROWS, HIDDEN), "f2"), {}
    for layer in range(shards):
        names = ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj")
        tensors = {f"model.layers.{layer}.{name}.weight": row for name in names}
        tensors[f"model.layers.{layer}.mlp.up_proj.weight"] = big
        if layer == 0:
            tensors |= {"model.embed_tokens.weight": row[None], "model.norm.weight": row}
        save_file(tensors, folder / f"{layer}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def convert_beside_copy(folder, shards):
    source, dest = folder / "source", folder / "dest"
    write_model(source, shards)
    runs = {"convert": [], "cp": []}
    for _ in range(3):
        for name, command in (("convert", (TOOL, "convert")), ("cp", ("cp", "-r"))):
            os.sync()
            runs[name].append(run(*command, source, dest))
            shutil.rmtree(dest)
    shutil.rmtree(source)
    return {f"{name}_s": statistics.median(runs[name]) for name in runs}


def measure(folder):
    register = ("import vllm.engine.arg_utils, vllm.model_executor.models", "import vllm_mhc; vllm_mhc.register()")
    yield "register", {"s": statistics.median(inside_python(*register) for _ in range(3))}
    warm_up = ("import torch", "from vllm_mhc import ops; ops.warm_up(4, 4096, torch.bfloat16, 'cpu')")
    for state in ("cold", "cached"):
        yield f"warm-up, {state}", {"s": inside_python(*warm_up, NUMBA_CACHE_DIR=str(folder / "numba"))}
    yield "--help", {"s": statistics.median(run(TOOL, "--help") for _ in range(5))}
    for shards in (2, 20):
        yield f"convert {shards / 4} GiB", convert_beside_copy(folder, shards)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for what, figures in measure(Path(temporary)):
            print(json.dumps({"what": what, **{name: round(value, 3) for name, value in figures.items()}}), flush=True)
