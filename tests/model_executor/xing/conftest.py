"""These tests also run on vLLM 0.30, whose engine cannot run without an accelerator."""

import shutil
from importlib.metadata import version

import pytest

import tests.support.engine  # noqa: F401  (it chooses the platform)
from tests.support.mhc_models import save_xing_tokenizer

TEMPLATE = (
    "{% if tools %}Call these with <tool_call>NAME</tool_call>: {{ tools | map(attribute='function.name') | list }}"
    "{% endif %}{% for m in messages %}{{ '<_user>' if m.role == 'user' else '<_bot></think>' }}{{ m.content }}"
    "{% endfor %}<_bot>{{ '<think>\\n' if enable_thinking | default(true) else '</think>' }}"
)


@pytest.fixture(scope="module", autouse=True)
def _platform():
    with pytest.MonkeyPatch.context() as patch:
        if version("vllm").startswith("0.30."):
            from vllm.platforms.cpu import CpuPlatform

            patch.setattr("vllm.platforms._current_platform", CpuPlatform())
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
        yield


@pytest.fixture(scope="session")
def chat_folder(mhc_model, tmp_path_factory):
    """A tiny Xing4.0 with its kind of tokenizer and chat template."""
    folder = shutil.copytree(mhc_model("xing4_0").folder, tmp_path_factory.mktemp("chat") / "xing")
    save_xing_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
