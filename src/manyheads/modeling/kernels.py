"""Triton kernels over the cache of `pages.py`: one stores new tokens, and one attends, in prefill and in decoding.

They compute what `PagedLayer` does. `launching.py` describes their arguments. Numbers of a head run to `WIDTH`, the
power of two at or above `D_HEAD`.
"""

# mypy: ignore-errors
# Triton reads every annotation as one of its own types.

from .keeps import FIRST_TOKENS
from .packing import SIZES_PER_OCTAVE, UNIT_SIZE

try:  # transformers demands every import of a checkpoint's code that is not guarded so
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError(
        "the kernels need Triton, which torch's builds for CUDA bring", name="triton"
    ) from error

FIRST_TOKENS, SIZES_PER_OCTAVE, UNIT_SIZE = map(tl.constexpr, (FIRST_TOKENS, SIZES_PER_OCTAVE, UNIT_SIZE))
NOTHING = tl.constexpr(-1e30)  # the largest score so far, before there is any
SLICE = tl.constexpr(
    16
)  # rows of a [d_head, d_head] matrix at a time, since a whole one may not fit on the chip


@triton.jit
def store(
    key,
    value,
    tokens,
    pages,
    heads,
    rounding,
    D_HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program writes `ROWS` new tokens of one KV head, exactly and, if the head has bits, packed."""
    kv_head = tl.program_id(1)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sequence = _sequence_of(token, pages, 1, 0)
    end = tl.load(pages.ends + sequence)
    position = tl.load(pages.lengths + sequence) - end + token
    is_new = (token >= tl.load(pages.starts + sequence)) & (token < end) & (token < tokens) & (position >= 0)
    source = (token.to(tl.int64) * tl.num_programs(1) + kv_head) * D_HEAD

    dim = tl.arange(0, WIDTH)[None, :]
    table, offset = _stripe(pages, heads.addresses + 4 * kv_head, BLOCK)
    page = _page(table + sequence * pages.table_stride, position, is_new, BLOCK)
    entry = _exact_entries(pages, page, offset, position, D_HEAD, BLOCK)[:, None] + dim
    wanted = is_new[:, None] & (dim < D_HEAD)
    tl.store(entry, tl.load(key + source[:, None] + dim, wanted), wanted)
    tl.store(entry + D_HEAD, tl.load(value + source[:, None] + dim, wanted), wanted)

    if rounding is not None:
        key_bits, value_bits = tl.load(heads.bits + 2 * kv_head), tl.load(heads.bits + 2 * kv_head + 1)
        if key_bits > 0:
            key_forms = tl.zeros((ROWS, WIDTH), tl.float32)
            value_forms = tl.zeros((ROWS, WIDTH), tl.float32)
            for first in range(0, D_HEAD, SLICE):
                part = first + tl.arange(0, SLICE)
                mean = rounding.key_mean + kv_head * D_HEAD
                own, partner = _pairs(mean, part, rounding, part < D_HEAD)
                turns = tl.load(rounding.turns + part, part < D_HEAD, 0.0)
                cos, sin = _cos_sin(position[:, None] * turns[None, :])
                readable = is_new[:, None] & (part < D_HEAD)[None, :]
                keys = tl.load(key + source[:, None] + part[None, :], readable, 0.0).to(tl.float32)
                keys -= own[None, :] * cos + partner[None, :] * sin
                matrix = rounding.key_matrix + kv_head * D_HEAD * D_HEAD
                key_forms += _precise_dot(keys, _matrix_rows(matrix, part, D_HEAD, WIDTH), key)
                values = tl.load(value + source[:, None] + part[None, :], readable, 0.0).to(tl.float32)
                value_forms += _precise_dot(values, _matrix_rows(rounding.mixing, part, D_HEAD, WIDTH), key)
            value_forms /= tl.load(rounding.value_size + kv_head)

            packed_table, packed_offset = _stripe(pages, heads.addresses + 4 * kv_head + 2, BLOCK)
            packed_page = _page(packed_table + sequence * pages.table_stride, position, is_new, BLOCK)
            key_codes = pages.pool + packed_page * pages.stride + packed_offset + position % BLOCK
            value_codes = key_codes + tl.cdiv(D_HEAD * key_bits, 8) * BLOCK
            sizes = value_codes + tl.cdiv(D_HEAD * value_bits, 8) * BLOCK
            _pack(key_forms, key_bits, rounding, key_codes, sizes, is_new, D_HEAD, BLOCK)
            _pack(value_forms, value_bits, rounding, value_codes, sizes + BLOCK, is_new, D_HEAD, BLOCK)


@triton.jit
def _pack(forms, bits, rounding, codes, sizes, is_new, D_HEAD: tl.constexpr, BLOCK: tl.constexpr):
    """`Packing.pack`, for [tokens, WIDTH]."""
    ROWS: tl.constexpr = forms.shape[0]
    WIDTH: tl.constexpr = forms.shape[1]
    step, middle = tl.load(rounding.steps + bits), ((1 << bits) - 1) * 0.5
    energy = tl.sum(forms * forms, 1)
    spacing = step * _size(_size_byte(tl.sqrt(energy / D_HEAD)))
    levels = tl.floor(forms / spacing[:, None] + (middle + 0.5))
    levels = tl.minimum(tl.maximum(levels, 0.0), 2 * middle)
    overlap = tl.sum((levels - middle) * forms, 1)
    tl.store(sizes, _size_byte(energy / tl.maximum(step * overlap, 1e-30)).to(tl.uint8), is_new)

    # Eight numbers fill exactly `bits` bytes, which one long word holds.
    levels = tl.where(tl.arange(0, WIDTH)[None, :] < D_HEAD, levels, 0.0).to(tl.int64)
    shifts = (tl.arange(0, 8) * bits).to(tl.int64)
    words = tl.sum(tl.reshape(levels, (ROWS, WIDTH // 8, 8)) << shifts[None, None, :], 2)
    for index in range(bits):
        byte = tl.arange(0, WIDTH // 8)[None, :] * bits + index
        wanted = is_new[:, None] & (8 * byte < D_HEAD * bits)
        tl.store(codes[:, None] + byte * BLOCK, (words >> (8 * index)).to(tl.uint8), wanted)


@triton.jit
def attend(
    query,
    output,
    log_totals,
    head_count,
    group_size,
    pages,
    heads,
    rounding,
    D_HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program has one KV head, and as rows its heads at a few tokens of one sequence. It reads `TILE` keys at a time.

    With `log_totals`, the keys are split over the grid's last axis, and `merge` joins the outputs.
    """
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    queries = ROWS // group_size
    sequence = _sequence_of(tl.program_id(0), pages, queries, 1)
    start, end = tl.load(pages.starts + sequence), tl.load(pages.ends + sequence)
    first_token = start + (tl.program_id(0) - start // queries - sequence) * queries
    length = tl.load(pages.lengths + sequence)
    if (first_token < start) | (first_token >= end):
        return

    row = tl.arange(0, ROWS)
    token = first_token + row // group_size
    head = tl.load(heads.readers + kv_head * group_size + row % group_size)
    is_real = (row // group_size < queries) & (token < end) & (head >= 0)
    position = length - end + token
    first, last = length - end + first_token, tl.minimum(length - end + first_token + queries, length) - 1
    query_rows = query + (token.to(tl.int64) * head_count + head)[:, None] * D_HEAD
    dim = tl.arange(0, WIDTH)
    has_number = is_real[:, None] & (dim < D_HEAD)[None, :]
    q = tl.load(query_rows + dim[None, :], has_number, 0.0)

    window, reach = tl.load(heads.windows + kv_head), tl.load(heads.reach)
    scaling, softcap = tl.load(heads.softmax), tl.load(heads.softmax + 1)
    # The softmax begins with the sink logit, as a key whose value is zero. A family without one has NOTHING there.
    largest = tl.where(split == 0, tl.load(heads.sinks + head, is_real, NOTHING), NOTHING)
    total = tl.full((ROWS,), 1.0, tl.float32)
    z = tl.zeros((ROWS, WIDTH), tl.float32)

    if rounding is not None:
        key_bits, value_bits = tl.load(heads.bits + 2 * kv_head), tl.load(heads.bits + 2 * kv_head + 1)
        far_start, far_end = tl.maximum(first - reach + 1, FIRST_TOKENS), last - window + 1
        far_first, far_stop = _share(far_start // TILE, tl.cdiv(far_end, TILE), split, splits)
        if (key_bits > 0) & (far_start < far_end) & (far_first < far_stop):
            query_forms = tl.zeros((ROWS, WIDTH), tl.float32)
            for part_start in range(0, D_HEAD, SLICE):
                part = part_start + tl.arange(0, SLICE)
                numbers = tl.load(
                    query_rows + part[None, :], is_real[:, None] & (part < D_HEAD)[None, :], 0.0
                )
                inverse = _matrix_rows(rounding.query_matrix + kv_head * D_HEAD * D_HEAD, part, D_HEAD, WIDTH)
                query_forms += _precise_dot(numbers.to(tl.float32) * scaling, inverse, query)
            lowering = tl.sum(query_forms * query_forms, 1) * 0.5 * tl.load(rounding.variances + key_bits)
            query_forms = (query_forms * tl.load(rounding.steps + key_bits)).to(q.dtype)

            # The mean key turns with RoPE. Turned back by a tile's first position, a query meets the same means in
            # every tile.
            _, partner = _pairs(query_rows, dim[None, :], rounding, has_number)
            turns = tl.load(rounding.turns + dim, dim < D_HEAD, 0.0)
            mean_rows = rounding.tile_means + (kv_head * D_HEAD + dim[:, None]) * TILE
            means = tl.load(mean_rows + tl.arange(0, TILE)[None, :], dim[:, None] < D_HEAD, 0.0).to(q.dtype)

            packed_table, packed_offset = _stripe(pages, heads.addresses + 4 * kv_head + 2, BLOCK)
            packed_table += sequence * pages.table_stride
            key_bytes, value_bytes = tl.cdiv(D_HEAD * key_bits, 8), tl.cdiv(D_HEAD * value_bits, 8)
            for tile in range(far_first, far_stop):
                column = tile * TILE + tl.arange(0, TILE)
                # Masked by whole blocks, so that loads stay wide. Any bytes unpack to finite numbers.
                is_held = (column // BLOCK >= far_start // BLOCK) & (column // BLOCK <= last // BLOCK)
                page = _page(packed_table, column, is_held, BLOCK)
                codes = pages.pool + packed_offset + page * pages.stride + column % BLOCK
                sizes = codes + (key_bytes + value_bytes) * BLOCK
                key_size = _size(tl.load(sizes).to(tl.float32))[None, :]
                value_size = _size(tl.load(sizes + BLOCK).to(tl.float32))[None, :]

                cos, sin = _cos_sin(tile * TILE * turns)
                turned = (q * cos[None, :] - partner * sin[None, :]).to(q.dtype)
                scores = _dot(query_forms, _levels(codes, key_bits, D_HEAD, WIDTH, BLOCK).to(q.dtype))
                scores = (scores - lowering[:, None] * key_size) * key_size + _dot(turned, means) * scaling
                distance = position[:, None] - column[None, :]
                visible = (distance >= window) & (distance < reach) & (column >= FIRST_TOKENS)[None, :]
                weights, largest, total, z = _softmax_step(scores, visible, softcap, largest, total, z)
                values = _levels(codes + key_bytes * BLOCK, value_bits, D_HEAD, WIDTH, BLOCK).to(q.dtype)
                z += _dot((weights * value_size).to(q.dtype), tl.trans(values))

            # Back from the values' forms. Neither factor may lose its range or its precision in 16 bits.
            root = tl.sqrt(tl.full((), D_HEAD, tl.float32))
            mixing = (_matrix_rows(rounding.mixing, dim, D_HEAD, WIDTH) * root).to(q.dtype)
            size = tl.load(rounding.value_size + kv_head) * tl.load(rounding.steps + value_bits) / root
            z = _dot((z / total[:, None]).to(q.dtype), mixing) * (total * size)[:, None]

    oldest = tl.maximum(first - window + 1, 0)
    table, offset = _stripe(pages, heads.addresses + 4 * kv_head, BLOCK)
    table += sequence * pages.table_stride
    before = tl.maximum(oldest // TILE - 1, 0)  # the tile before the window stands for the first tokens' tile
    exact_first, exact_stop = _share(before, last // TILE + 1, split, splits)
    for index in range(exact_first, exact_stop):
        exact_column = tl.where(index == before, 0, index) * TILE + tl.arange(0, TILE)
        # Other pages may have been freed, and hold anything.
        is_kept = (exact_column <= last) & ((exact_column >= oldest) | (exact_column < FIRST_TOKENS))
        exact_page = _page(table, exact_column, is_kept, BLOCK)
        entry = _exact_entries(pages, exact_page, offset, exact_column, D_HEAD, BLOCK)[:, None] + dim[None, :]
        readable = is_kept[:, None] & (dim < D_HEAD)[None, :]
        exact_scores = _dot(q, tl.trans(tl.load(entry, readable, 0.0))) * scaling
        age = position[:, None] - exact_column[None, :]
        is_seen = (age >= 0) & (age < tl.where(exact_column < FIRST_TOKENS, reach, window)[None, :])
        pattern, largest, total, z = _softmax_step(exact_scores, is_seen, softcap, largest, total, z)
        z += _dot(pattern.to(q.dtype), tl.load(entry + D_HEAD, readable, 0.0))

    output_row = (token.to(tl.int64) * head_count + head) * splits + split
    tl.store(output + output_row[:, None] * D_HEAD + dim[None, :], z / total[:, None], has_number)
    if log_totals is not None:
        tl.store(log_totals + output_row, largest + tl.log(total), is_real)


@triton.jit
def merge(parts, log_totals, output, D_HEAD: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    """A program weighs the splits of one head at one token by their shares of the softmax."""
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    splits = row * SPLITS + tl.arange(0, SPLITS)
    log_total = tl.load(log_totals + splits)
    share = tl.exp(log_total - tl.max(log_total))
    part = tl.load(parts + splits[:, None] * D_HEAD + dim[None, :], dim[None, :] < D_HEAD, 0.0)
    tl.store(output + row * D_HEAD + dim, tl.sum(part * share[:, None], 0) / tl.sum(share), dim < D_HEAD)


@triton.jit
def _softmax_step(scores, visible, softcap, largest, total, z):
    """Take one more tile into a running softmax. Gives its weights, and the state at their scale."""
    if softcap > 0:
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
    scores = tl.where(visible, scores, float("-inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    weights = tl.exp(scores - new_largest[:, None])
    fading = tl.exp(largest - new_largest)
    return weights, new_largest, total * fading + tl.sum(weights, 1), z * fading[:, None]


@triton.jit
def _sequence_of(index, pages, divisor, GAP: tl.constexpr):
    """By bisection: the last sequence for which `start // divisor + GAP * sequence` is at most `index`."""
    sequence = index * 0
    step = pages.search_step
    while step > 0:
        further = sequence + step
        exists = further < pages.sequences
        begins = tl.load(pages.starts + further, exists, 0) // divisor + GAP * further
        sequence = tl.where(exists & (begins <= index), further, sequence)
        step //= 2
    return sequence


@triton.jit
def _share(first, stop, split, splits):
    """One split's run of the tiles from `first` to `stop`."""
    each = tl.cdiv(tl.maximum(stop - first, 0), splits)
    return first + split * each, tl.minimum(first + (split + 1) * each, stop)


@triton.jit
def _stripe(pages, address, BLOCK: tl.constexpr):
    """A stripe's block table, and its first byte in a page."""
    group, table = tl.load(address), pages.tables[0]
    for other in tl.static_range(1, len(pages.tables)):
        if group == other:
            table = pages.tables[other]
    return table, tl.load(address + 1) * BLOCK


@triton.jit
def _page(table, position, is_held, BLOCK: tl.constexpr):
    return tl.load(table + position // BLOCK, is_held, 0).to(tl.int64)


@triton.jit
def _exact_entries(pages, page, offset, position, D_HEAD: tl.constexpr, BLOCK: tl.constexpr):
    """Where each token's key begins. Its value follows."""
    NUMBER_BYTES: tl.constexpr = pages.numbers.dtype.element_ty.primitive_bitwidth // 8
    stripe = tl.multiple_of((page * pages.stride + offset) // NUMBER_BYTES, 16 // NUMBER_BYTES)
    return pages.numbers + stripe + position % BLOCK * (2 * D_HEAD)


@triton.jit
def _levels(codes, bits, D_HEAD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The tokens whose bytes begin at `codes`, as [WIDTH, tokens], in steps from the middle level."""
    first_bit = tl.minimum(tl.arange(0, WIDTH), D_HEAD - 1)[:, None] * bits
    byte = codes[None, :] + first_bit // 8 * BLOCK
    word = tl.load(byte).to(tl.int32) | tl.load(byte + BLOCK, first_bit % 8 + bits > 8, 0).to(tl.int32) << 8
    highest = (1 << bits) - 1
    return (word >> first_bit % 8 & highest).to(tl.float32) - highest * 0.5


@triton.jit
def _pairs(vector, dim, rounding, wanted):
    """A vector's numbers, and those that RoPE turns each of them with."""
    partner = tl.load(rounding.partners + dim)
    return tl.load(vector + dim, wanted, 0.0), tl.load(vector + partner, wanted, 0.0)


@triton.jit
def _cos_sin(turns):
    """Of whole turns in float64, since float32 would be off by a thousandth of a radian at 32k tokens."""
    angle = (turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586
    return tl.cos(angle), tl.sin(angle)


@triton.jit
def _matrix_rows(matrix, rows, D_HEAD: tl.constexpr, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(
        matrix + rows[:, None] * D_HEAD + column, (rows[:, None] < D_HEAD) & (column < D_HEAD), 0.0
    )


@triton.jit
def _dot(left, right):
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _precise_dot(left, right, model):
    """Of float32 factors. TensorFloat-32 is as precise as a `model` in 16 bits is."""
    if model.dtype.element_ty == tl.float32:  # noqa: SIM108, since this is decided while compiling
        product = _dot(left, right)
    else:
        product = tl.dot(left, right, input_precision="tf32")
    return product


@triton.jit
def _size(byte):
    return tl.exp2((byte - UNIT_SIZE) / SIZES_PER_OCTAVE)


@triton.jit
def _size_byte(size):
    rounded = tl.floor(tl.log2(tl.maximum(size, 1e-30)) * SIZES_PER_OCTAVE + 0.5)
    return tl.minimum(tl.maximum(rounded + UNIT_SIZE, 0.0), 255.0)
