"""An engine that says what it is told to, behind vLLM's own server, chat renderer and detokenizer."""

from types import SimpleNamespace

import xgrammar
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.detokenizer import IncrementalDetokenizer


class EngineStandIn:
    errored = False
    input_processor = None

    def __init__(self, vllm_config):
        self.vllm_config, self.model_config = vllm_config, vllm_config.model_config
        self.renderer = renderer_from_config(vllm_config)
        self.tokenizer = self.renderer.tokenizer
        self.steps = []  # the token ids of each step of the next answer
        self._params = None

    def encode(self, text):
        """As the continuation of a line, to which SentencePiece adds no space."""
        start = len(self.tokenizer.encode("\n"))
        return [*self.tokenizer.encode("\n" + text)[start:], self.tokenizer.eos_token_id]

    def check_admission(self, *args, **kwargs):
        pass

    async def is_tracing_enabled(self):
        return False

    def allows(self, text):
        """Whether the last request's grammar lets the model say this once it has reasoned."""
        if (constraint := self._params.structured_outputs) is None:
            return True
        compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(self.tokenizer))
        matcher = xgrammar.GrammarMatcher(compiler.compile_structural_tag(constraint.structural_tag))
        return matcher.accept_string(text) and matcher.accept_token(self.tokenizer.eos_token_id)

    async def generate(self, prompt, params, request_id, **_):
        self._params, prompt_ids = params, prompt["prompt_token_ids"]
        request = SimpleNamespace(sampling_params=params, prompt_token_ids=prompt_ids, prompt_embeds=None)
        detokenizer = IncrementalDetokenizer.from_new_request(self.tokenizer, request)
        is_streamed = params.output_kind == RequestOutputKind.DELTA
        steps = self.steps if is_streamed else [[token for step in self.steps for token in step]]
        for count, ids in enumerate(steps, 1):
            is_last = count == len(steps)
            detokenizer.update(ids, stop_terminated=is_last)
            text = detokenizer.get_next_output_text(is_last, delta=True)
            output = CompletionOutput(0, text, ids, None, None, finish_reason="stop" if is_last else None)
            yield RequestOutput(request_id, None, prompt_ids, None, [output], is_last)
