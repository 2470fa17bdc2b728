"""tilefold as an attention implementation of Hugging Face transformers."""

from ._switch import enable_context_parallel

__all__ = ["NAME", "enable_context_parallel", "register"]

NAME = "tilefold"


def register() -> None:
    """Lets models load with `attn_implementation="tilefold"`. Calling it again does no harm."""
    # Importing transformers takes seconds, and it may not be installed.
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._describe import describe_mask
    from ._forward import attention_forward

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, describe_mask)
