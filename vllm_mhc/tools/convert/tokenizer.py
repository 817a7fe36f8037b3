"""Makes the new checkpoint tokenise as its source does, whether or not this package is imported."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig

from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.json_text import parse_object, write_object

_SETTINGS = "tokenizer_config.json"


def name_tokenizer_class(folder: Path, source_config: PreTrainedConfig) -> None:
    """Write down the class that the source gets.

    transformers picks it by the model type as well as by the tokenizer's files, and ours may be unknown to it.
    """
    path = folder / _SETTINGS
    settings = parse_object(path.read_bytes(), _SETTINGS) if path.exists() else {}
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in ("tokenizer.*", "vocab.*", "tekken.json", "*.model"))
    if not has_vocabulary or "auto_map" in settings:  # which names the class whatever the model type
        return
    if settings:
        write_object(settings, path)  # as UTF-8, which is all that transformers reads
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=source_config, trust_remote_code=False)
    except Exception as error:  # tokenizer libraries fail with any type
        raise CheckpointError(f"transformers cannot load the source's tokenizer: {error!r}") from error
    write_object(settings | {"tokenizer_class": type(tokenizer).__name__}, path)
