"""The state of fixed size that a linear-attention, state-space or convolution layer keeps for each sequence."""

from collections.abc import Callable

from manyheads.calculator.configs.fields import Fields
from manyheads.calculator.layers import LayerState

StateReader = Callable[[Fields], LayerState]


def mamba2_state(inner: int, d_state: int, groups: int, kernel: int) -> LayerState:
    """The convolution runs over the input and, for each group, over B and C. Mamba 1 has no groups."""
    return LayerState(recurrent=inner * d_state, convolution=kernel * (inner + 2 * groups * d_state))


def delta_net(fields: Fields) -> LayerState:
    values = fields.count("linear_num_value_heads") * fields.count("linear_value_head_dim")
    return mamba2_state(
        inner=values,
        d_state=fields.count("linear_key_head_dim"),
        groups=fields.count("linear_num_key_heads"),
        kernel=fields.count("linear_conv_kernel_dim"),
    )


def kimi_delta(fields: Fields) -> LayerState:
    names = ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim")
    if fields.get(names[0]) is None:
        fields = fields.section("linear_attn_config")
        names = ("num_heads", "head_dim", "short_conv_kernel_size")
    heads, d_head, kernel = map(fields.count, names)
    return mamba2_state(heads * d_head, d_head, heads, kernel)


def mamba(fields: Fields) -> LayerState:
    inner = fields.optional_count("intermediate_size") or fields.count("expand") * fields.count("hidden_size")
    return mamba2_state(inner, fields.count("state_size"), 0, fields.count("conv_kernel"))


def mamba2(fields: Fields) -> LayerState:
    inner = fields.count("num_heads") * fields.count("head_dim")
    return mamba2_state(
        inner, fields.count("state_size"), fields.count("n_groups"), fields.count("conv_kernel")
    )


def jamba(fields: Fields) -> LayerState:
    inner = fields.count("mamba_expand") * fields.count("hidden_size")
    return mamba2_state(inner, fields.count("mamba_d_state"), 0, fields.count("mamba_d_conv"))


def bamba(fields: Fields) -> LayerState:
    inner = fields.optional_count("mamba_d_ssm") or fields.count("mamba_expand") * fields.count("hidden_size")
    groups = fields.count("mamba_n_groups")
    return mamba2_state(inner, fields.count("mamba_d_state"), groups, fields.count("mamba_d_conv"))


def nemotron_h(fields: Fields) -> LayerState:
    return mamba2_state(
        inner=fields.count("mamba_num_heads") * fields.count("mamba_head_dim"),
        d_state=fields.count("ssm_state_size"),
        groups=fields.count("n_groups", "mamba_n_groups"),
        kernel=fields.count("conv_kernel", "mamba_d_conv"),
    )


def lfm2(fields: Fields) -> LayerState:
    return LayerState(recurrent=0, convolution=fields.count("conv_L_cache") * fields.count("hidden_size"))


def lightning(fields: Fields) -> LayerState:
    heads = fields.count("num_attention_heads")
    d_head = fields.optional_count("head_dim") or fields.count("hidden_size") // heads
    return LayerState(recurrent=heads * d_head**2, convolution=0)


def griffin(fields: Fields) -> LayerState:
    width = fields.optional_count("lru_width") or fields.count("hidden_size")
    return LayerState(recurrent=width, convolution=(fields.count("conv1d_width") - 1) * width)
