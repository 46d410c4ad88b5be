"""A GGUF file's vocabulary as a tokenizer that gives llama.cpp's ids.

transformers has a converter too. It drops SmolLM's rule for digits and SentencePiece's switch for the space, and adds
tokens of its own.
"""

from pathlib import Path
from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from nibbletune.base.llama_cpp.families import Unsupported
from nibbletune.io import files

Metadata = dict[str, Any]

# llama.cpp takes these for control tokens and stops at them, whatever the file says.
ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
_SPACE = "\u2581"  # SentencePiece's mark for a space.
# With these splitting rules, llama.cpp takes a word that is a token whole, and adds a BOS unless the file says no.
_LIKE_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
_SPECIAL_IDS = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
}


def write_tokenizer(metadata: Metadata, folder: Path) -> None:
    """It may raise Unsupported, or KeyError for a part that the file lacks."""
    tokens = metadata[Keys.Tokenizer.LIST]
    kind = metadata[Keys.Tokenizer.MODEL]
    if kind not in ("gpt2", "llama"):
        raise Unsupported(f"a model with a {kind} tokenizer")
    tokenizer = _byte_level(metadata) if kind == "gpt2" else _sentencepiece(metadata)
    tokenizer.add_tokens(_added_tokens(metadata))

    special = {
        name: tokens[metadata[key]] for name, key in _SPECIAL_IDS.items() if metadata.get(key, -1) in range(len(tokens))
    }
    usually_adds_bos = kind == "llama" or metadata.get(Keys.Tokenizer.PRE) in _LIKE_LLAMA_3
    if "bos_token" in special and metadata.get(Keys.Tokenizer.ADD_BOS, usually_adds_bos):
        bos = special["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", "$B"], special_tokens=[(bos, metadata[Keys.Tokenizer.BOS_ID])]
        )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    files.write_json(folder / "tokenizer_config.json", settings | special | _chat_templates(metadata))


def _byte_level(metadata: Metadata) -> Tokenizer:
    rule = metadata.get(Keys.Tokenizer.PRE)
    merges = [tuple(merge.split(" ")) for merge in metadata[Keys.Tokenizer.MERGES]]
    tokenizer = Tokenizer(BPE(_ids(metadata), merges, ignore_merges=rule in _LIKE_LLAMA_3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(_splitting_steps(rule))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _splitting_steps(rule: str | None) -> list[pre_tokenizers.PreTokenizer]:
    if rule == "gpt-2":
        return [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    if rule == "smollm":
        return [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    if rule not in GGUF_PRE_TOKENIZER_SPLITS:
        raise Unsupported(f"a model that splits text by the rule {rule or 'default'}")
    split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[rule]), "isolated")
    return [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


def _sentencepiece(metadata: Metadata) -> Tokenizer:
    ids = _ids(metadata)
    scores = dict(zip(metadata[Keys.Tokenizer.LIST], metadata[Keys.Tokenizer.SCORES], strict=True))
    tokenizer = Tokenizer(BPE(ids, generate_merges(ids, scores), byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get(Keys.Tokenizer.ADD_PREFIX, True):  # Before each text, also one that follows an added token.
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _ids(metadata: Metadata) -> dict[str, int]:
    """Without the tokens that only pad the embedding at its end, so that new ones can take their rows."""
    tokens = metadata[Keys.Tokenizer.LIST]
    kinds = metadata[Keys.Tokenizer.TOKEN_TYPE]
    count = 1 + max(index for index, kind in enumerate(kinds) if kind != TokenType.UNUSED)
    return {token: index for index, token in enumerate(tokens[:count])}


def _added_tokens(metadata: Metadata) -> list[AddedToken]:
    """Those that llama.cpp finds in a text before it splits the rest."""
    return [
        AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
        for token, kind in zip(metadata[Keys.Tokenizer.LIST], metadata[Keys.Tokenizer.TOKEN_TYPE], strict=True)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) or token in ENDS_OF_TURNS
    ]


def _chat_templates(metadata: Metadata) -> dict[str, Any]:
    """As tokenizer_config.json has them."""
    key = Keys.Tokenizer.CHAT_TEMPLATE
    if key not in metadata:
        return {}
    named = {name: metadata[f"{key}.{name}"] for name in metadata.get(Keys.Tokenizer.CHAT_TEMPLATES, ())}
    if not named:
        return {"chat_template": metadata[key]}
    templates = {"default": metadata[key]} | named
    return {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}
