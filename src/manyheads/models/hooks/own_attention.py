"""Run a model with an attention function of the caller's."""

from manyheads.models.hooks.attention import AttentionInputs
from manyheads.models.hooks.sites import add_attention_hook as attending_with

__all__ = ["AttentionInputs", "attending_with"]
