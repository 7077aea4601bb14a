"""What can't be read from an op's samples or schema, each with its reason. Patterns match whole names."""

import re
from collections.abc import Callable
from functools import cache


def named(pattern: str) -> Callable[[str], bool]:
    """A test for cell names that ignores the `nn.functional.` prefix and any variant."""
    compiled = re.compile(rf"(?:nn\.functional\.)?(?:{pattern})(?:\.[\w-]+)?", re.VERBOSE)
    return cache(lambda name: compiled.fullmatch(name) is not None)


_CATEGORIES = {
    "random": named(
        r"""rand\w*|normal|uniform|bernoulli|multinomial|cauchy|exponential|geometric|log_normal|poisson|rrelu
        |\w*dropout(\dd)?"""
    ),
    "optimizer": named(r"_foreach_\w+|_fused_\w+|_amp_\w+"),
    "recurrent": named(r"nn\.(LSTM|GRU|RNN)\w*"),
    "vision": named(r"torchvision\.ops\.\w+"),
    "attention": named(r".*attention.*"),
    "convolution": named(r"conv\w*\dd"),
    "pooling": named(r"\w*pool\dd\w*"),
    "normalisation": named(
        r".*(batch|layer|group|instance|rms|response)_norm\w*|(masked\.)?normalize|.*softm(ax|in).*"
    ),
    "loss": named(r"\w*_loss|\w*cross_entropy\w*|kl_div"),
    "resampling": named(r"interpolate|_?upsample\w*|grid_sample\w*"),
    "matmul": named(
        r"""(add|badd)?b?mm|(add)?mv|addr|v?dot|matmul|__rmatmul__|(bi)?linear|einsum|inner|outer|tensordot|kron
        |linalg\.(multi_dot|vecdot)|(torch\._|_)?scaled_mm\w*|_(grouped|int|weight_int\dpack)_mm"""
    ),
    "fft": named(r"fft\.i?[hr]?fft[2n]?|i?stft"),
    "sorting": named(
        r"(arg|m)?sort|topk|kthvalue|(masked\.|nan)?median|mode|(nan)?quantile|unique\w*|searchsorted|bucketize"
    ),
    "reduction": named(
        r"""masked\.(?!logaddexp)\w+|(max|min)\.reduction\w+|aminmax|(var|std)_mean|cum\w+|log(cum)?sumexp|norm|dist
        |linalg\.vector_norm|[cp]dist|pairwise_distance|cosine_similarity|trap\w+|sum_to_size|trace|cov|corrcoef"""
    ),
    "linalg": named(
        r"""linalg\.(?!cross|diagonal|vander)\w+|cholesky\w*|lu\w*|svd\w*|pca_lowrank|geqrf|ormqr|qr|pinverse|logdet
        |matrix_exp|triangular_solve"""
    ),
    "indexing": named(
        r"""index_\w+|scatter\w*|gather|take\w*|put|__getitem__|masked_(select|scatter)|_unsafe_masked\w+|embedding\w*
        |one_hot|nonzero\w*|argwhere|_segment_reduce|repeat_interleave|bincount|unravel_index"""
    ),
    "creation": named(
        r"""(new_)?(empty|zeros|ones|full)\w*|arange|(lin|log)space|eye|scalar_tensor|tri[lu]_indices
        |signal\.windows\.\w+"""
    ),
    "elementwise": named(
        r"addc(mul|div)|clamp|lerp|where|masked_fill|gelu|hardswish|leaky_relu|logaddexp2|native_dropout_backward"
    ),
}
_CATEGORY_OF_GROUP = {"UnaryUfuncInfo": "elementwise", "BinaryUfuncInfo": "elementwise", "ReductionOpInfo": "reduction"}


def category(name: str, group: str, exact: bool) -> str:
    """Sorts an op into a group such as `elementwise` or `linalg`, by its name or else its OpInfo class."""
    for found, matches in _CATEGORIES.items():
        if matches(name):
            return found
    return _CATEGORY_OF_GROUP.get(group, "movement" if exact else "other")


rounds_despite_samples = named(
    r"""div|floor_divide|fmod|remainder|__rmod__|round\.decimals\w+|hist\w+|linalg\.matrix_rank|(is|all)close|arange
    |linspace|diff|ldexp|.*softm(ax|in)|float_power|linalg\.norm|sparse\.mm|_amp_\w+|softshrink|native_dropout_backward
    |bernoulli|multinomial|randint\w*|randperm|linalg\.ldl\w+|torchvision\.ops\.nms|max_pool2d_with_indices_backward
    |_?scaled_mm"""
)
"""On OpInfo's samples these come out exact, but they round on the way and other inputs show it."""

is_bit_exact = named(r"nextafter")
"""Its whole effect is one unit in the last place."""

truncates_to_integer = named(r"(lin|log)space|masked\.logsumexp")
"""In an integer dtype they compute in floating point and truncate, so the last digit is not fixed."""

first_output_only = named(r"_?native_(batch|layer|group)_norm\w*|_batch_norm_with_update")
"""The other outputs are saved for backward, and their dtype and shape differ between CUDA and the CPU."""

converges_despite_randomness = named(r"(svd|pca)_lowrank")

writes_by_index = named(r"index_(put|copy)|scatter|put|max_unpool\dd|max_pool2d_with_indices_backward")
"""With a repeated index the last writer wins, and no order is promised. Their indices are left as they are."""

needs_structured_input = named(
    r"""searchsorted|bucketize|histogram\w*|_segment_reduce|ctc_loss|embedding_bag|multilabel_margin_loss|istft
    |fft\.(hfft|irfft)\w*|max_unpool\dd|max_pool2d_with_indices_backward|as_strided\w*|_unsafe_masked\w+|multinomial
    |sparse\.\w+|torchvision\.ops\.\w+|_fused_\w+|_amp_\w+"""
)
"""Their inputs must be sorted, or agree with one another, and the CPU does not check. Anything else is undefined."""

counts_with_its_values = named(
    r"bincount|one_hot|repeat_interleave|unravel_index|special\.\w*polynomial\w*|linalg\.matrix_power|tensor_split"
)
"""A value sets a size or a number of iterations, so a huge one would exhaust memory or time."""

reads_storage = named(r"as_strided\w*|resize_\w*")
"""They address the storage, so their results depend on layout by design."""

casts_to_integer = named(r"byte|char|short|int|long")
"""A float outside the target's range has no defined result."""

multiplies_along = named(r"(masked\.)?(cum)?prod|(index|scatter)_reduce\.prod|linalg\.vander")
"""A long product overflows, in a way that depends on the order, unless its factors are near one."""

trusts_its_shapes = named(
    r".*scaled_dot_product.*|_?native_batch_norm\w*|_batch_norm_with_update|_softmax_backward_data|lu_unpack|\w*\.?l\w+_solve"
)
"""The CPU does not check that their operands' shapes agree, so trying shapes out would read out of bounds."""

fails_on_empty = named(r"pdist|multi_margin_loss|linalg\.lstsq")
"""The CPU's own kernel crashes, or leaves part of its result uncomputed."""

overflows_in_float64 = named(r"soft_margin_loss")
"""The CPU takes exp(x * y) as it comes, so far from zero there is no reference."""

hides_its_steps = named(r"linear_cross_entropy|igammac?")
"""Large terms cancel inside one op, where the roundings can't be modelled one by one. They are judged in norm."""

wants_equal_layouts = named(r"_fused_\w+")
"""The CPU's kernels ignore strides, and CUDA's refuse operands whose strides differ."""

ATTENTION_KERNELS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "math": "MATH"}
forces_a_fused_kernel = named(r"scaled_dot_product_attention\.(flash|efficient)")
"""Those kernels rule out a last dimension whose stride is not 1. Unforced, torch gives such inputs to another."""


def forcing(name: str) -> dict[str, str]:
    """The argument that keeps a cell of attention with its kernel."""
    kernel = ATTENTION_KERNELS.get(name.rpartition(".")[2])
    return {"kernel": kernel} if kernel else {}


reads_bit_patterns = named(r"hash_tensor")
"""The bits of a NaN are not fixed."""

adds_atomically = named(
    r"""(index|scatter)_(add|reduce)|index_put|put|_unsafe_masked_index_put_accumulate|embedding_bag|_segment_reduce"""
)
gradient_adds_atomically = named(
    r"""index_select|gather|take\w*|__getitem__|_unsafe_masked_index|embedding|repeat_interleave|cum(max|min)|pad
    |\w*pool\dd|interpolate|_?upsample\w*|grid_sample\w*|unfold\w*|as_strided\w*|bilinear"""
)
"""GPUs scatter these with atomic additions, which round to the tensor's own dtype every time.

On every device, torch adds up bilinear's gradient in that way too, one output feature at a time.
"""

is_for_the_cpu_only = named(r".*_for_cpu")

HOST_ARGUMENTS = {"tensor_split": 1}
"""Positions of tensors that torch wants on the CPU whatever the device."""
