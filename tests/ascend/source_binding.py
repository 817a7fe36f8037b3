"""Builds a stand-in for `vllm_ascend_C` from the source of a vllm-ascend release that has no wheel.

The whole binding needs CANN's headers. Its mHC part does not, so that part is cut out and compiled: the real
schemas, argument checks and Meta kernels. As with a wheel, a call that passes the checks fails to find its kernel.
"""

import re
import subprocess
import tarfile

OPS = ("npu_hc_post", "npu_hc_pre_v2", "npu_hc_pre_v3")
# From the first helper of HcPost to the end of the last function of HcPre.
FUNCTIONS = r"^at::Tensor construct_hc_post_output_tensor.*npu_hc_pre_v3_(?:npu|meta)\(.*?^}$"

SOURCE = """
#include <torch/types.h>
#include <torch/library.h>
#define EXEC_NPU_CMD(name, ...) TORCH_CHECK(false, #name " not in libopapi.so")
namespace vllm_ascend {{
{functions}
namespace meta {{
{meta_functions}
}}}}
TORCH_LIBRARY(_C_ascend, ops) {{ {definitions} }}
TORCH_LIBRARY_IMPL(_C_ascend, Meta, ops) {{ {meta_definitions} }}
"""
LOADER = 'import torch\n\ntorch.ops.load_library(__file__.replace("vllm_ascend_C.py", "mhc_binding.so"))\n'


def _cut(text):
    statements = [match for op in OPS for match in re.findall(rf'ops\.(?:def|impl)\(\s*"{op}["(].*?;', text, re.DOTALL)]
    return re.search(FUNCTIONS, text, re.DOTALL | re.MULTILINE)[0], "\n".join(statements)


def build_binding(archive, site):
    with tarfile.open(archive) as files:
        folder = files.next().name.partition("/")[0]
        npu, meta = (
            files.extractfile(f"{folder}/csrc/torch_binding{end}.cpp").read().decode() for end in ("", "_meta")
        )
    (functions, definitions), (meta_functions, meta_definitions) = _cut(npu), _cut(meta)
    source = SOURCE.format(
        functions=functions, definitions=definitions, meta_functions=meta_functions, meta_definitions=meta_definitions
    )
    torch, package = site / "torch", site / "vllm_ascend"
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    command = ["g++", *options, "-o", package / "mhc_binding.so", "-x", "c++", "-", *libraries]
    subprocess.run(command, input=source, text=True, check=True)
    (package / "vllm_ascend_C.py").write_text(LOADER)
