"""The families of vision-language models, and how each differs in what its language model gets."""

import inspect
from typing import Any, NamedTuple

import transformers

from isotrain.errors import UserError


class Family(NamedTuple):
    #: A token's rotary position has a time, a row and a column.
    has_grid_positions: bool = False
    #: The tokens of a picture attend to each other in both directions.
    sees_whole_pictures: bool = False
    #: The stock model takes the features of all pictures as one tensor, and not as a list.
    joins_features: bool = False


_FAMILIES = {
    "gemma3": Family(sees_whole_pictures=True, joins_features=True),
    "idefics3": Family(),
    "llava": Family(),
    "qwen2_5_vl": Family(has_grid_positions=True),
    "qwen3_vl": Family(has_grid_positions=True),
}


def family_of(architecture: Any) -> Family:
    """Another family may need inputs that we don't know of, and would train wrongly without a word."""
    if architecture.model_type not in _FAMILIES:
        raise UserError(
            f"model.name: task vision takes models of the types {', '.join(_FAMILIES)}, not {architecture.model_type}"
        )
    # An older model would take this argument with any others, and ignore the pictures.
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(architecture)]
    if "mm_encoder_outputs" not in inspect.signature(model_class.forward).parameters:
        raise UserError(f"task: vision needs a later transformers than {transformers.__version__}, such as 5.27")
    return _FAMILIES[architecture.model_type]


def feature_shape(architecture: Any, tokens: int) -> tuple[int, int, int]:
    """[levels, tokens, width]. The first level replaces embeddings. Qwen3-VL adds the others after its first layers."""
    levels = 1 + len(getattr(architecture.vision_config, "deepstack_visual_indexes", ()))
    return levels, tokens, architecture.get_text_config().hidden_size
