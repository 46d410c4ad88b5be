"""Which block type each matrix gets in a file of each type. These are llama-quantize's choices, and a test says so."""

from collections.abc import Mapping

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from nibbletune.base.llama_cpp.families import Family

USUAL_BLOCKS = {
    "q4_0": Type.Q4_0,
    "q5_0": Type.Q5_0,
    "q5_1": Type.Q5_1,
    "q4_k_s": Type.Q4_K,
    "q4_k_m": Type.Q4_K,
    "q5_k_s": Type.Q5_K,
    "q5_k_m": Type.Q5_K,
    "q6_k": Type.Q6_K,
}
_FOR_OTHER_WIDTHS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_LAYERS_OF_A_70B = 80


def block_types(kind: str, widths: Mapping[str, int], family: Family) -> dict[str, Type]:
    """`widths` has the number of inputs of each matrix to quantize, by its name in the file."""
    head = "output.weight" if "output.weight" in widths else "token_embd.weight"
    return {
        name: _for_width(Type.Q6_K if name == head else _chosen(kind, name, family), width)
        for name, width in widths.items()
    }


def _chosen(kind: str, name: str, family: Family) -> Type:
    """The value projections and the MLPs' last get more bits in some layers."""
    usual = USUAL_BLOCKS[kind]
    is_value = ".attn_v." in name or ".attn_qkv." in name
    if not is_value and ".ffn_down" not in name:
        return usual
    config = family.config
    layer = int(name.split(".")[1])
    layers = config.num_hidden_layers
    eighth = layers // 8
    if kind.endswith("_m") and (layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2):
        return Type.Q6_K
    if kind == "q4_k_s" and layer < (4 if is_value else eighth):
        return Type.Q5_K
    is_70b = layers == _LAYERS_OF_A_70B and config.num_key_value_heads < config.num_attention_heads
    return Type.Q5_K if is_value and is_70b and usual == Type.Q4_K else usual


def _for_width(chosen: Type, width: int) -> Type:
    """A row must be whole blocks."""
    for candidate in (chosen, _FOR_OTHER_WIDTHS.get(chosen, chosen)):
        block_size, _ = GGML_QUANT_SIZES[candidate]
        if width % block_size == 0:
            return candidate
    return Type.F16
