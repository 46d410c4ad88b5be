"""The vision towers that we write, in the terms of llama.cpp's projector file. It has the rest of each built in."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import gguf
import torch
from gguf import VisionProjectorType
from torch import Tensor

from nibbletune.base.anatomy import Anatomy
from nibbletune.base.llama_cpp.families import Unsupported
from nibbletune.export.llama_cpp.picture_prompts import Placeholder

_GELUS = ("gelu", "gelu_pytorch_tanh")  # llama.cpp has the second, which is within 0.001 of the first.
_PROJECTOR_LAYERS = 3  # The `gguf` package numbers them as it does the tower's.
_PIXTRAL_THETA = 10_000
_ROW_BREAK = "[IMG_BREAK]"


class Sizes(NamedTuple):
    """A tower's sizes, for which each family has its own names."""

    layers: int
    heads: int
    image: int  # The side of the square that its positions were learnt for, in pixels.
    norm_epsilon: float


class Tower(ABC):
    """A vision tower with its projector and its preprocessing. Creating one may raise Unsupported."""

    kind: str  # llama.cpp's name for it.
    prefixes: ClassVar[dict[str, str]]  # Those of its tensors, each with what the `gguf` package has in its place.

    def __init__(self, config: Any, image_processor: Any, vocabulary: dict[str, int]) -> None:
        """`config` is the whole model's."""
        self.config = config
        self.vision = config.vision_config
        self.image_processor = image_processor
        self.vocabulary = vocabulary
        self._name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, max(self.sizes.layers, _PROJECTOR_LAYERS))
        activation = self.vision.hidden_act
        features = {f"{activation} activations": activation not in (*_GELUS, "silu")} | self._unsupported_features()
        for feature, is_present in features.items():
            if is_present:
                raise Unsupported(f"a {config.model_type} model with {feature}")

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @property
    @abstractmethod
    def placeholder(self) -> Placeholder: ...

    @property
    def difference(self) -> str:
        """What llama.cpp does with a picture that transformers does not, and that no setting changes."""
        return "resizes a picture with another filter than training did"

    @property
    def flags(self) -> list[str]:
        """llama-server's flags for the settings that it does not read from the file."""
        return []

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        sizes = self.sizes
        processor = self.image_processor
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(self.kind)
        writer.add_vision_projection_dim(self.config.text_config.hidden_size)
        writer.add_vision_embedding_length(self.vision.hidden_size)
        writer.add_vision_feed_forward_length(self.vision.intermediate_size)
        writer.add_vision_patch_size(self.vision.patch_size)
        writer.add_vision_block_count(sizes.layers)
        writer.add_vision_head_count(sizes.heads)
        writer.add_vision_image_size(sizes.image)
        writer.add_vision_attention_layernorm_eps(sizes.norm_epsilon)
        writer.add_vision_use_gelu(self.vision.hidden_act in _GELUS)
        writer.add_vision_use_silu(self.vision.hidden_act == "silu")
        writer.add_vision_image_mean(_per_channel(processor.image_mean if processor.do_normalize else 0))
        writer.add_vision_image_std(_per_channel(processor.image_std if processor.do_normalize else 1))
        self._write_own_settings(writer)

    def tensor_names(self, anatomy: Anatomy) -> list[str]:
        """The model's tensors that the file is made from."""
        return [name for name in anatomy.shapes if name.startswith(tuple(self.prefixes))]

    def converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """What the file holds of one of those, by its names there."""
        return {self._file_name(name): tensor}

    def _file_name(self, name: str) -> str:
        prefix = next(prefix for prefix in self.prefixes if name.startswith(prefix))
        usual_name = self.prefixes[prefix] + name.removeprefix(prefix)
        mapped = self._name_map.get_name(usual_name, try_suffixes=(".weight", ".bias"))
        if not mapped:
            raise Unsupported(f"a model with {name}")
        return mapped

    @abstractmethod
    def _unsupported_features(self) -> dict[str, Any]:
        """Whether the model has each feature that llama.cpp assumes away."""

    @abstractmethod
    def _write_own_settings(self, writer: gguf.GGUFWriter) -> None: ...


class Siglip(Tower):
    """The tower of Idefics3 and of Gemma 3, which reads squares of one size."""

    @property
    def sizes(self) -> Sizes:
        vision = self.vision
        return Sizes(vision.num_hidden_layers, vision.num_attention_heads, vision.image_size, vision.layer_norm_eps)

    def _unsupported_features(self) -> dict[str, Any]:
        # llama.cpp tells the two matrices of an MLP apart by their shapes, since early files had their names swapped.
        return {"square MLPs in its tower": self.vision.intermediate_size == self.vision.hidden_size}


class Idefics3(Siglip):
    """Also SmolVLM. A picture is cut into tiles, which an overview follows. One that fits a tile is only that."""

    kind = VisionProjectorType.IDEFICS3
    prefixes: ClassVar = {"model.vision_model.": "model.vision_model.", "model.connector.": "model.connector."}

    @property
    def placeholder(self) -> Placeholder:
        # llama.cpp writes the empty line between the tiles and the overview even where there are no tiles.
        return Placeholder("<image>", lead="" if self._has_tiles else "\n\n")

    @property
    def difference(self) -> str:
        if self._has_tiles:
            return "pads a picture with black to fill its tiles, where training stretched it"
        return super().difference

    @property
    def _has_tiles(self) -> bool:
        processor = self.image_processor
        return processor.do_image_splitting and processor.size["longest_edge"] > self.vision.image_size

    def _unsupported_features(self) -> dict[str, Any]:
        return super()._unsupported_features() | {
            "tiles of another size": self.image_processor.max_image_size["longest_edge"] != self.vision.image_size,
            "no token <global-img>": "<global-img>" not in self.vocabulary,
        }

    def _write_own_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vision_projector_scale_factor(self.config.scale_factor)
        if self._has_tiles:  # With this key, llama.cpp shows even a single tile twice: as a tile, and as the overview.
            writer.add_vision_preproc_image_size(self.image_processor.size["longest_edge"])


class Gemma3(Siglip):
    """A picture is one square, whose patches are pooled."""

    kind = VisionProjectorType.GEMMA3
    placeholder = Placeholder("<start_of_image>", margin="\n\n")
    prefixes: ClassVar = {
        "model.vision_tower.": "model.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    }
    difference = "pads a picture with black to make it square, where training stretched it"

    def converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if ".head." in name:  # SigLIP's own pooling, which Gemma does not use.
            return {}
        if name.endswith("mm_soft_emb_norm.weight"):  # It multiplies by one more than its weight.
            tensor = tensor + 1
        return super().converted(name.replace("projection_weight", "projection.weight"), tensor)

    def _unsupported_features(self) -> dict[str, Any]:
        return super()._unsupported_features() | {"pan and scan": self.image_processor.do_pan_and_scan}

    def _write_own_settings(self, writer: gguf.GGUFWriter) -> None:
        patches_a_side = self.vision.image_size // self.vision.patch_size
        writer.add_vision_projector_scale_factor(patches_a_side // math.isqrt(self.config.mm_tokens_per_image))


class Qwen3(Tower):
    """Qwen 3.5's. A picture keeps its shape, within limits on its area."""

    kind = VisionProjectorType.QWEN3VL
    placeholder = Placeholder("<|vision_start|><|image_pad|><|vision_end|>")
    prefixes: ClassVar = {
        "model.visual.merger.norm.": "visual.merger.ln_q.",
        "model.visual.merger.linear_fc1.": "visual.merger.mlp.0.",
        "model.visual.merger.linear_fc2.": "visual.merger.mlp.2.",
        "model.visual.": "visual.",
    }

    @property
    def sizes(self) -> Sizes:
        vision = self.vision
        image_size = math.isqrt(vision.num_position_embeddings) * vision.patch_size
        return Sizes(vision.depth, vision.num_heads, image_size, norm_epsilon=1e-6)

    @property
    def flags(self) -> list[str]:
        size = self.image_processor.size
        token_area = (self.vision.patch_size * self.vision.spatial_merge_size) ** 2
        fewest = max(1, size["shortest_edge"] // token_area)  # Despite their names, both are areas.
        most = max(1, size["longest_edge"] // token_area)
        return ["--image-min-tokens", str(min(fewest, most)), "--image-max-tokens", str(most)]

    def converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        file_name = self._file_name(name)
        if name.endswith("patch_embed.proj.weight"):  # It spans two frames, and the file has a kernel for each.
            return {file_name: tensor[:, :, 0], f"{file_name}.1": tensor[:, :, 1]}
        return {file_name: tensor}

    def _unsupported_features(self) -> dict[str, Any]:
        return {"patches of another shape": (self.vision.spatial_merge_size, self.vision.temporal_patch_size) != (2, 2)}

    def _write_own_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vision_spatial_merge_size(self.vision.spatial_merge_size)


class Pixtral(Tower):
    """Mistral 3's. A picture keeps its shape, and a token of the text model ends each of its rows."""

    kind = VisionProjectorType.PIXTRAL
    placeholder = Placeholder("[IMG]")
    prefixes: ClassVar = {
        "model.vision_tower.": "vision_tower.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    }
    difference = "limits a picture's area and not its longer side, and rounds its sides to the nearest token and not up"

    @property
    def sizes(self) -> Sizes:
        vision = self.vision
        return Sizes(vision.num_hidden_layers, vision.num_attention_heads, vision.image_size, norm_epsilon=1e-5)

    @property
    def flags(self) -> list[str]:
        token_side = self.vision.patch_size * self.config.spatial_merge_size
        tokens_a_side = math.ceil(self.image_processor.size["longest_edge"] / token_side)
        return ["--image-min-tokens", "1", "--image-max-tokens", str(tokens_a_side**2)]

    def tensor_names(self, anatomy: Anatomy) -> list[str]:
        return [*super().tensor_names(anatomy), f"{anatomy.embedding}.weight"]

    def converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if name.endswith("embed_tokens.weight"):
            return {"v.token_embd.img_break": tensor[self.vocabulary[_ROW_BREAK]]}
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _neighbours_paired(tensor, self.sizes.heads)
        return super().converted(name, tensor)

    def _unsupported_features(self) -> dict[str, Any]:
        return {
            "other rotary positions in its tower": self.vision.rope_parameters["rope_theta"] != _PIXTRAL_THETA,
            "features from an inner layer of its tower": self.config.vision_feature_layer != -1,
            "another activation in its projector": self.config.projector_hidden_act not in _GELUS,
            f"no token {_ROW_BREAK}": _ROW_BREAK not in self.vocabulary,
        }

    def _write_own_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vision_spatial_merge_size(self.config.spatial_merge_size)


TOWERS: dict[str, type[Tower]] = {  # By the type of the whole model.
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "gemma3": Gemma3,
    "qwen3_5": Qwen3,
    "qwen3_5_moe": Qwen3,
    "mistral3": Pixtral,
}


def _neighbours_paired(weight: Tensor, heads: int) -> Tensor:
    """Its rows for llama.cpp, which rotates neighbouring dimensions where transformers pairs the halves of a head."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _per_channel(value: float | list[float]) -> list[float]:
    return torch.tensor(value, dtype=torch.float64).expand(3).tolist()
