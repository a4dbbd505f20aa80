"""The one table of operators. It drives the tests of values, layouts and guard pages, and docs/operators.md.

A row is an expression, with operands from `samples.Operands` in braces. Rows are grouped under the rule in
tools/fuzz/rules.py that says how closely they must match eager. Each is tried in every dtype that eager accepts, and in
each layout and shape of its family. Random operators are in `distributions.py`.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Row:
    code: str
    rule: str


@dataclasses.dataclass(frozen=True)
class Family:
    title: str
    rank: int | None  # Of the operand `a`. None allows any, even 0.
    rows: list[Row]


def rows(rule, text):
    """One row a line. `name|name: code` gives a row for each name, which takes the place of `$`."""
    found = []
    for line in filter(None, map(str.strip, text.replace("|\n", "|").splitlines())):
        names, _, code = line.partition(": ") if "$" in line else ("", "", line)
        found += [Row(code.replace("$", name.strip()), rule) for name in names.split("|")]
    return found


def family(title, rank, **by_rule):
    return Family(title, rank, [row for rule, text in by_rule.items() for row in rows(rule, text)])


_MATH = "exp|exp2|expm1|log|log2|log10|log1p|sqrt|sin|cos|tan|asin|acos|atan|sinh|cosh|tanh|asinh|acosh|atanh|erf|erfc"
_COMPARISONS = "eq|ne|lt|le|gt|ge"
_POLYNOMIALS = "|".join(f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw")

FAMILIES = [
    family(
        "Signs, rounding and tests",
        None,
        exact="""
            abs|neg|sign|sgn|floor|ceil|trunc|round|frac|reciprocal|square|relu|nan_to_num|frexp: torch.$({a})
            isnan|isinf|isfinite|isposinf|isneginf|logical_not|bitwise_not: torch.$({a})
            torch.nan_to_num({a}, 1.5, 2, -3)
            F.hardtanh({a}, 1, 5)
            F.threshold({a}, 1, 20)
            torch.clamp({a}, 1, 50)
            clamp_min|clamp_max: torch.$({a}, 1)
        """,
        bits="""
            torch.signbit({a})
            torch.copysign({a}, {b})
            aten.copysign.Scalar({a}, -1)
        """,
        cast="bool|uint8|int8|int16|int32|int64|float16|bfloat16|float32|float64: {a}.to(torch.$)",
    ),
    family(
        "Arithmetic",
        None,
        exact="""
            add|sub|rsub|mul|div: aten.$.Tensor({a}, {b})
            add|sub|rsub|mul|div: aten.$.Scalar({a}, 3)
            +|*|/: {a} $ 0.1
            +|*: {a} $ {typed('int16')}
            +|*: {a} $ {new()}.double()
            nextafter|heaviside: torch.$({a}, {b})
            torch.where({mask}, {a}, {b})
            torch.where({mask}, {a}, 2.5)
            {a}.masked_fill({mask}, 3)
            {a}.masked_fill({mask}, {new()})
        """,
        extreme="""
            maximum|minimum|fmax|fmin|clamp_min|clamp_max: torch.$({a}, {b})
            torch.clamp({a}, {b}, {c})
        """,
        formula="""
            add|sub: torch.$({a}, {b}, alpha=3)
            addcmul|addcdiv: torch.$({a}, {b}, {c}, value=2)
            torch.lerp({a}, {b}, {unit})
            torch.lerp({a}, {b}, 0.75)
        """,
    ),
    family(
        "Division with rounding",
        None,
        division="""
            floor_divide|remainder|fmod: torch.$({a}, {nonzero})
            floor_divide|remainder|fmod: aten.$.Scalar({a}, 3)
            aten.remainder.Scalar_Tensor(7, {nonzero})
            floor|trunc: torch.div({a}, {nonzero}, rounding_mode='$')
            floor|trunc: aten.div.Scalar_mode({a}, 4, rounding_mode='$')
        """,
    ),
    family(
        "Comparisons and bits",
        None,
        exact=f"""
            {_COMPARISONS}|logical_and|logical_or|logical_xor: torch.$({{a}}, {{b}})
            {_COMPARISONS}: torch.$({{a}}, 1)
            bitwise_and|bitwise_or|bitwise_xor: torch.$({{a}}, {{b}})
            bitwise_and|bitwise_or|bitwise_xor: torch.$({{a}}, True)
            bitwise_and|bitwise_or|bitwise_xor: torch.$(5, {{a}})
            torch.isin({{a}}, {{new(5)}})
        """,
    ),
    family(
        "Shifts and divisors",
        None,
        exact="""
            __lshift__|__rshift__|bitwise_left_shift|bitwise_right_shift: aten.$({integer}, {typed('int8')})
            __lshift__|__rshift__|bitwise_left_shift|bitwise_right_shift: aten.$({integer}, 3)
            bitwise_left_shift|bitwise_right_shift: torch.$(77, {integer})
            gcd|lcm: torch.$({integer} >> 1, {b} >> 1)
        """,
    ),
    family(
        "Math functions",
        None,
        function=f"""
            {_MATH}|rsqrt|sigmoid|deg2rad|rad2deg: torch.$({{a}})
            atan2|hypot|xlogy|special.xlog1py|pow: torch.$({{a}}, {{b}})
            Scalar_Self: aten.xlogy.$(2, {{a}})
            Scalar_Other: aten.xlogy.$({{a}}, 2)
            torch.special.xlog1py(2, {{a}})
            torch.special.xlog1py({{a}}, 2)
            2|3|0.5|-1.5: {{a}} ** $
            2 ** {{a}}
        """,
        formula="""
            lgamma|sinc|angle: torch.$({a})
            logaddexp|logaddexp2: torch.$({a}, {b})
            torch.logit({unit})
            torch.logit({a}, 0.125)
            torch.round({a}, decimals=1)
        """,
    ),
    family(
        "Activations",
        None,
        formula="""
            gelu|silu|mish|elu|celu|selu|softplus|softshrink|hardshrink|hardsigmoid|hardswish|leaky_relu|
                logsigmoid|softsign|tanhshrink|relu6: F.$({a})
            F.gelu({a}, approximate='tanh')
            F.softplus({a}, 2, 3)
            F.prelu({a}, {new(1)})
            F.rrelu({a})
        """,
        statistic="F.glu({new(3, 2 * n)})",
    ),
    family(
        "Special functions",
        1,
        special=f"""
            digamma|erfcx|i0|i0e|i1|i1e|airy_ai|spherical_bessel_j0|bessel_j0|bessel_j1|bessel_y0|bessel_y1|ndtr|entr|
                modified_bessel_i0|modified_bessel_i1|modified_bessel_k0|modified_bessel_k1|log_ndtr|
                scaled_modified_bessel_k0|scaled_modified_bessel_k1: torch.special.$({{real}})
            digamma|i0: torch.special.$({{integer}})
            erfinv|ndtri: torch.special.$({{unit}})
            torch.polygamma(2, {{unit}})
            torch.special.zeta({{above_one}}, {{unit}})
            torch.special.zeta(2.5, {{unit}})
            torch.special.zeta({{above_one}}, 2)
            {_POLYNOMIALS}: torch.special.$({{unit}}, {{below(6, n)}})
            {_POLYNOMIALS}: torch.special.$({{unit}}, 3)
            {_POLYNOMIALS}: torch.special.$(0.25, ({{unit}} * 6).floor())
        """,
    ),
    family(
        "Creation",
        None,
        exact="""
            zeros|ones|eye: torch.$({n}, dtype={dtype})
            torch.eye(3, {n}, dtype={dtype})
            torch.full({shape}, 3, dtype={dtype})
            torch.scalar_tensor(3, dtype={dtype})
            torch.tensor([1, 0, 3], dtype={dtype})
            aten.lift_fresh_copy({a})
            zeros_like|ones_like|zero: aten.$({a})
            full_like|fill: aten.$({a}, 3)
            aten.fill.Tensor({a}, {new()})
            new_zeros|new_ones: {a}.$((2, {n}))
            {a}.new_full((2, {n}), 1)
            torch.fill(torch.empty({shape}, dtype={dtype}), 1)
            torch.fill(torch.empty_like({a}), 1)
            torch.fill(torch.empty_permuted((2, {n}), (1, 0), dtype={dtype}), 1)
            torch.fill(torch.empty_strided((2, {n}), (1, 2), dtype={dtype}), 1)
            torch.fill({a}.new_empty((2, {n})), 1)
            torch.fill({a}.new_empty_strided((2, {n}), (1, 2)), 1)
            torch.arange({n}, dtype={dtype})
            aten.arange.start(2, {n + 2}, dtype={dtype})
            torch.arange({n}, 0, -3, dtype={dtype})
            aten.range.default(1, {n + 1}, dtype={dtype})
            aten.range.step(1, {n + 1}, 2, dtype={dtype})
            tril_indices|triu_indices: torch.$(4, {n}, 1)
            F.one_hot({below(5, n)}, 5)
        """,
        formula="""
            linspace|logspace: torch.$(0, 1, {n}, dtype={dtype})
            linspace|logspace: torch.$(torch.tensor(0), 1, {n}, dtype={dtype})
            linspace|logspace: torch.$(0, torch.tensor(1), {n}, dtype={dtype})
            linspace|logspace: torch.$(torch.tensor(0), torch.tensor(1), {n}, dtype={dtype})
            bartlett|blackman|hamming|hann: torch.$_window({n}, dtype={dtype})
            bartlett|blackman|hamming|hann: torch.$_window({n}, False, dtype={dtype})
            torch.hamming_window({n}, True, 0.5, dtype={dtype})
            torch.hamming_window({n}, True, 0.5, 0.25, dtype={dtype})
        """,
    ),
    family(
        "Views",
        2,
        exact="""
            |_copy: aten.alias$({a})
            |_copy: aten.detach$({a})
            |_copy: aten.t$({a})
            |_copy: aten.transpose$({a}, 0, -1)
            |_copy: aten.permute$({a}, (1, 0))
            |_copy: aten.expand$({a}, (2, -1, -1))
            |_copy: aten.diagonal$({a}, 1)
            |_copy: aten.select$({a}, 1, -1)
            |_copy: aten.slice$({a}, 1, 1, None, 2)
            |_copy: aten.narrow$({a}, 1, 1, {n - 1})
            |_copy: aten.unfold$({a}, 1, 3, 2)
            |_copy: aten.unsqueeze$({a}, 1)
            |_copy: aten.squeeze$({a}[None])
            |_copy: aten.squeeze$({a}[None], 0)
            |_copy: aten.squeeze$({a}[None], [0, 1])
            |_copy: aten.view$({a}, (1, {m}, {n}))
            |_copy: aten.as_strided$({new(3, n)}.contiguous(), (2, {n}), (1, 1))
            split|split_copy|unsafe_split: aten.$({a}, {n // 2 + 1}, 1)
            split_with_sizes|split_with_sizes_copy|unsafe_split_with_sizes: aten.$({a}, (1, {n - 1}), 1)
            unbind|unbind_copy: aten.$({new(2, n)})
            reshape|_reshape_copy: aten.$({a}, ({n}, {m}))
            aten._unsafe_view({a}.contiguous().clone(), ({n}, {m}))
            |_copy: aten._reshape_alias$({a}.contiguous(), ({m * n},), (1,))
        """,
        bits="uint8|int16|int32: {a}.view(torch.$)\naten.view_copy.dtype({a}, torch.int8)",
    ),
    family(
        "Copying and joining",
        2,
        exact="""
            {a}.clone()
            aten.copy({a}, {new(n)})
            {a}.flip(0, 1)
            {a}.roll(5, 1)
            {a}.roll(-2)
            {a}.repeat(2, 1, 3)
            {a}.repeat_interleave(2, 1)
            {a}.rot90()
            torch.cat([{a}, {new(m, 2)}, {b}], 1)
            torch.stack([{a}, {b}], -1)
            tril|triu: {a}.$(1)
            {a}.diag_embed(1)
            F.pad({a}, (2, 3, -1, 1), value=1)
            reflect|replicate|circular: F.pad({a}, (2, 3), '$')
            {a}.slice_scatter({new(m, n // 2)}, 1, 1, None, 2)
            {a}.select_scatter({new(m)}, 1, 1)
            {a}.diagonal_scatter({new(min(m, n))})
            {a}.contiguous().clone().as_strided_scatter({new(2, 2)}, (2, 2), (3, 1), 1)
            torch.block_diag({a}, {b})
        """,
    ),
    family(
        "Reductions",
        None,
        exact="""
            any|all|argmax|argmin|count_nonzero: {a}.$()
            any|all|argmax|argmin|count_nonzero|max|min: {a}.$(-1)
            any|all|count_nonzero: {a}.$((0,))
            _is_all_true|_is_any_true: aten.$({mask})
            aten.count_nonzero.default({a}, 0)
        """,
        extreme="""
            max|min|aminmax: {a}.$()
            amax|amin: {a}.$(0, keepdim=True)
        """,
        sums="""
            sum|nansum: {a}.$()
            0|-1: {a}.sum($)
        """,
        averages="""
            mean|nanmean: {a}.$()
            0|-1: {a}.mean($)
        """,
        products="{a}.prod()\n{a}.prod(-1)",
    ),
    family(
        "Statistics and softmax",
        None,
        statistic="""
            var|std|var_mean|std_mean: torch.$({a}, -1)
            {a}.var(0, correction=0)
            logsumexp|log_softmax: {a}.$(-1)
            0|1|2|3: torch.linalg.vector_norm({a}, $, -1)
            torch.linalg.vector_norm({new(3, 17)}, torch.inf, 1)
            aten.linalg__powsum({a}, 2, [0])
            aten.norm.Scalar({a})
            aten.norm.ScalarOpt_dim({a}, 1, [0])
            aten.norm.ScalarOpt_dtype({a}, 2, dtype=torch.float64)
            aten.norm.ScalarOpt_dim_dtype({a}, 2, [0], True, dtype=torch.float64)
            F.normalize({a}, dim=-1)
        """,
        softmax="0|-1: {a}.softmax($)\naten._safe_softmax({a}, -1)",
    ),
    family(
        "Scans, sorting and searching",
        None,
        exact="""
            cummax|cummin: {a}.$(-1)
            {a}.sort(dim=0, stable=True)
            {a}.sort(dim=-1, descending=True, stable=True)
            torch.bucketize({a}, {ascending(9)})
            torch.bucketize(1, {ascending(9)}, right=True)
            torch.searchsorted({ascending(*shape[:-1], 9)}, {a}, right=True, out_int32=True)
            torch.searchsorted({ascending(9)}.flip(0), {a}, sorter=torch.arange(8, -1, -1))
            torch.searchsorted({ascending(9)}, 1)
        """,
        extreme="""
            {a}.sort().values
            {a}.topk({min(n, 3)}).values
            {a}.kthvalue(1).values
            median|nanmedian: {a}.$()
            median|nanmedian: {a}.$(-1).values
        """,
        no_ties="""
            {unique}.topk({min(n, 3)}, largest=False)
            median|mode: {unique}.$(-1)
        """,
        sums="0|-1: {a}.cumsum($)",
        products="{a}.cumprod(-1)",
        statistic="logcumsumexp|_logcumsumexp: aten.$({a}, -1)",
    ),
    family(
        "Gathering and scattering",
        2,
        exact="""
            {a}[{below(m, 4, 1)}, {below(n, 5)}]
            {a}[:, {below(n, 17)} - {n}]
            aten._unsafe_index({a}, [{below(m, 5)}])
            {a}.index_select(1, {below(n, 9)})
            {a}.gather(1, {below(n, m, 19)})
            {a}.take({below(m * n, 2, 9)})
            F.embedding({below(m, 2, 3)}, {a})
            {a}.masked_scatter({mask}, {b})
            {a}.scatter(1, {permutation(m, n)}, {b})
            {a}.scatter(1, {below(n, m, 3)}, 1)
            {a}.index_copy(1, {permutation(n)}, {b})
            {a}.index_fill(1, {below(n, 3)}, 1)
            {a}.index_fill(1, {below(n, 3)}, {new()})
            index_put|_unsafe_index_put|_index_put_impl: aten.$({a}, [None, {permutation(n)}], {b})
            {a}.put({permutation(m * n)}, {b})
            torch.nonzero_static({a}, size=20)
            torch.repeat_interleave(torch.arange(5), output_size=10)
        """,
        sums="""
            {a}.scatter_add(1, {below(n, m, n)}, {b})
            {a}.scatter(1, {below(n, m, n)}, {b}, reduce='add')
            {a}.scatter(1, {below(n, m, n)}, 2, reduce='add')
            {a}.index_add(0, {below(m, m)}, {b}, alpha=2)
            {a}.index_put(({below(m, m)},), {b}, accumulate=True)
        """,
        extreme="""
            amax|amin: {a}.scatter_reduce(1, {below(n, m, n)}, {b}, '$', include_self=False)
            {number}.index_reduce(1, {below(n, n)}, {b}, 'amax')
        """,
        averages="{a}.scatter_reduce(1, {below(n, m, n)}, {b}, 'mean')",
        products="{a}.scatter_reduce(1, {below(n, m, n)}, {b}, 'prod')",
    ),
    family(
        "Segments and histograms",
        2,
        exact="""
            torch.histc({a}, 8, -4, 4)
            torch.histogram({wide}, 8, range=(-4, 4))
            torch.histogram({wide}, torch.arange(-4, 5, dtype={dtype}))[0]
        """,
        statistic="""
            sum|mean|max: F.embedding_bag({below(m, 9)}, {a}, torch.tensor([0, 2, 2, 7]), mode='$')
            aten._embedding_bag({a}, {below(m, 9)}, torch.tensor([0, 4]), per_sample_weights={new(9)})[0]
            aten.embedding_renorm({a}, {below(m, 4)}, 1.5, 2)
            sum|mean|max|min: torch.segment_reduce({new(6, n)}, '$', lengths=torch.tensor([1, 3, 2]))
        """,
    ),
    family(
        "Matrix products and distances",
        2,
        dots="""
            {a} @ {new(n, 19)}
            {a} @ {new(n)}
            dot|vdot: torch.$({new(n)}, {new(n)})
            F.linear({a}, {new(33, n)}, {new(33)})
            torch.addmv({new(m)}, {a}, {new(n)}, beta=2)
            {new(2, m, n)} @ {new(2, n, 7)}
            baddbmm|addbmm: torch.$({new(7)}, {new(2, m, n)}, {new(2, n, 7)}, beta=2, alpha=3)
            torch.einsum('ij,kj->ki', {a}, {b})
            torch.outer({new(m)}, {new(n)})
            torch.addr({a}, {new(m)}, {new(n)}, beta=2, alpha=3)
            torch._int_mm({a}, {new(n, 8)})
        """,
        statistic="""
            1|2: torch.cdist({a}, {new(4, n)}, $, 'donot_use_mm_for_euclid_dist')
            F.pdist({a})
            F.cosine_similarity({a}, {b})
        """,
    ),
    family(
        "Losses",
        2,
        statistic="""
            mse|l1|smooth_l1|huber|soft_margin: F.$_loss({a}, {b})
            F.mse_loss({a}, {b}, reduction='none')
            F.binary_cross_entropy({unit}, {unit}.flip(0))
            F.binary_cross_entropy_with_logits({a}, {unit})
            F.kl_div({a}, {unit}, reduction='batchmean')
            nll_loss|cross_entropy: F.$({a}, {below(n, m)}, ignore_index=1)
            F.cross_entropy({a}, {below(n, m)}, label_smoothing=0.1, reduction='none')
            F.nll_loss({new(2, m, 3, n)}, {below(m, 2, 3, n)})
            F.multi_margin_loss({a}, {below(n, m)}, reduction='none')
        """,
    ),
    family(
        "Normalisation and attention",
        4,
        standardized="""
            F.layer_norm({a}, ({n},), {new(n)}, {new(n)}, 0.01)
            F.rms_norm({a}, ({n},), {new(n)}, 0.01)
            F.group_norm({a}, 2, {new(k)}, {new(k)}, 0.01)
            F.instance_norm({a}, eps=0.01)
            F.batch_norm({a}, {new(k)}, {positive(k)}, {new(k)}, {new(k)}, eps=0.01)
            aten._batch_norm_no_update({a}, {new(k)}, {new(k)}, {new(k)}, {positive(k)}, 0.1, 0.01)[0]
            aten._native_batch_norm_legit_no_training({a}, None, None, {new(k)}, {positive(k)}, 0.1, 0.01)[0]
            aten._native_batch_norm_legit.no_stats({a}, {new(k)}, None, True, 0.1, 0.01)[0]
            0|3|4: aten._native_batch_norm_legit_functional({wide}, None, None, {new(k)}, {new(k)}, True, 0.1, 0.01)[$]
            F.local_response_norm({a}, 3)
            False|True: F.scaled_dot_product_attention({a}, {b}, {c}, is_causal=$)
            F.scaled_dot_product_attention({a}, {b}, {c}, {new(m, m)})
        """,
    ),
    family(
        "Sequences",
        3,
        exact="""
            nearest|nearest-exact: F.interpolate({a}, {2 * n}, mode='$')
        """,
        extreme="F.max_pool1d({a}, 3, 2, 1, return_indices=True)",
        windows="""
            F.conv1d({a}, {new(5, k, 3)}, {new(5)}, 2, 1)
            F.conv_transpose1d({a}, {new(k, 3, 3)}, None, 2, 1, 1)
        """,
        averages="F.avg_pool1d({a}, 3, 2, 1)\nF.adaptive_avg_pool1d({a}, 3)",
        statistic="F.interpolate({a}, 5, mode='linear')",
    ),
    family(
        "Images",
        4,
        exact="""
            reflect|replicate: F.pad({a}, (2, 1, 0, 2), '$')
            F.max_unpool2d({a}, 2 * torch.arange({m * n}).view({m}, {n}).expand({shape}), 2)
            nearest|nearest-exact: F.interpolate({a}, ({2 * m}, {3 * n}), mode='$')
            F.pixel_shuffle({a}, 2)
            F.channel_shuffle({a}, 2)
            F.unfold({a}, (2, 3), 1, 1, 2)
        """,
        extreme="""
            F.max_pool2d({a}, 3, 2, 1, ceil_mode=True, return_indices=True)
            F.adaptive_max_pool2d({a}, (2, 3), return_indices=True)
            aten.fractional_max_pool2d({a}, (2, 2), (2, 3), {fractions(shape[0], k, 2)})
        """,
        windows="""
            F.conv2d({a}, {new(17, k, 3, 3)}, {new(17)}, 1, 1)
            F.conv2d({a}, {new(6, k // 2, 2, 3)}, None, (2, 1), (0, 2), (1, 2), 2)
            F.conv2d({a}, {new(k, 1, 3, 3)}, None, 2, 1, 1, {k})
            F.conv_transpose2d({a}, {new(k, 3, 3, 2)}, {new(3)}, 2, 1)
        """,
        sums="F.fold({new(2, 8, 3 * (n - 1))}, (4, {n}), 2)",
        averages="""
            F.avg_pool2d({a}, 3, 2, 1, True, False)
            F.adaptive_avg_pool2d({a}, (2, 3))
        """,
    ),
    family(
        "Resampling images",
        4,
        statistic="""
            bilinear|bicubic: F.interpolate({real}, (4, 11), mode='$', align_corners=True)
            bilinear|bicubic|lanczos: aten._upsample_$2d_aa({real}, (2, 5), False)
            bilinear|bicubic: F.grid_sample({a}, {new(shape[0], 2, 9, 2)}, '$', 'zeros', False)
            border|reflection: F.grid_sample({a}, {new(shape[0], 2, 9, 2)}, 'bilinear', '$', True)
        """,
    ),
    family(
        "Volumes",
        5,
        exact="""
            reflect|replicate: F.pad({a}, (2, 1, 0, 2, 1, 0), '$')
            F.max_unpool3d({a}, torch.arange({shape[2] * m * n}).view({shape[2:]}).expand({shape}), 2)
            nearest|nearest-exact: F.interpolate({a}, scale_factor=2, mode='$')
        """,
        extreme="""
            F.max_pool3d({a}, 2, return_indices=True)
            F.adaptive_max_pool3d({a}, 2, return_indices=True)
            aten.fractional_max_pool3d({a}, (1, 2, 2), (1, 1, 3), {fractions(shape[0], k, 3)})
        """,
        windows="""
            F.conv3d({a}, {new(3, k, 2, 2, 3)}, {new(3)}, 1, 1)
            F.conv_transpose3d({a}, {new(k, 2, 2, 1, 3)}, None, 2)
        """,
        averages="F.avg_pool3d({a}, 2, 2, 1)\nF.adaptive_avg_pool3d({a}, 2)",
        statistic="""
            F.interpolate({a}, (3, 2, 5), mode='trilinear')
            F.grid_sample({a}, {new(shape[0], 1, 2, 9, 3)}, align_corners=False)
        """,
    ),
    family(
        "Primitives of PyTorch's decompositions",
        2,
        exact=f"""
            abs|neg|floor|ceil|trunc|round|isfinite|clone|view_of: prims.$({{a}})
            add|sub|mul|{_COMPARISONS}: prims.$({{a}}, {{b}})
            prims.convert_element_type({{a}}, torch.float64)
            prims.broadcast_in_dim({{a}}, ({{m}}, 2, {{n}}), (0, 2))
            prims.collapse_view({{a}}.contiguous(), 0, 1)
            prims.reshape({{a}}, ({{n}}, {{m}}))
            prims.split_dim({{a}}, 1, 1)
            prims.squeeze({{a}}[None], (0,))
            prims.transpose({{a}}, (1, 0))
            prims.iota({{n}}, start=2, step=3, dtype=torch.int32, device=torch.device('cpu'), requires_grad=False)
        """,
        division="prims.div({real}, {nonzero})",
        function=f"{_MATH}|lgamma: prims.$({{real}})",
    ),
]
