"""Cauvis, the one adapter that all blocks of the ViT share. The defaults are its authors' code.

    The code                                   The paper
R = Linear(softmax(X Pᵀ / √C) · Linear(P))     Linear(softmax(svd(X Wq (P Wk)ᵀ / √C)) · Linear(P))
m = SiLU(Linear(R))                            sigmoid(Linear(R + X))
u = SiLU(Linear(Linear(R)))                    sigmoid(Linear(Linear(R + X)))
f = high_pass(u) + u                           grid_filter(u)

X' = δ·X + α·m + β·f

`Cauvis.forward` is this formula. The ViT calls `Cauvis.bind`, a faster form with the same result.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cauvis_lit.backbone.fourier import grid_filter, high_pass, high_pass_product
from cauvis_lit.backbone.interfaces import Adapter
from cauvis_lit.backbone.svd import SoftThreshold, TopK
from cauvis_lit.errors import require_fraction, require_not_negative, require_positive
from cauvis_lit.layers.linear import Linear, linear


class Attention(NamedTuple):
    """Each [B, N, P]."""

    scores: Tensor
    after_svd: Tensor
    weights: Tensor


class Branches(NamedTuple):
    """Each broadcasts to [B, N, C]. Without the Fourier branch, its three are None."""

    total: Tensor
    main: Tensor  # α·m
    fourier: Tensor | None = None  # β·f
    unfiltered: Tensor | None = None  # u
    filtered: Tensor | None = None


class Cauvis(Adapter):
    """Tokens attend to learned prompts; a plain and a Fourier branch add the result to them.

    Args:
        dim: The ViT's width.
        prompts: How many prompts. With 0, the branches read the tokens alone.
        prompt_std: The standard deviation of the initial prompts. At 0 they are and stay equal.
        projections: Whether only the values have a linear map, or queries and keys too.
        svd: How the scores' singular values are shrunk before the softmax.
        svd_k: How many of them `top_k` keeps.
        svd_threshold: What `soft` subtracts from each, as a fraction of their root mean square.
        branch_input: Whether the branches read the attention's result, or that plus the tokens.
        activation: The activation of both branches.
        filter: The code's high-pass along the tokens, plus its input, or a filter over the grid.
        filter_cutoff: A 2D filter's cutoff, as a fraction of the Nyquist frequency or, for
            `amplitude_2d`, of the largest amplitude.
        fourier_branch: Whether there is a Fourier branch.
    """

    prompts: Tensor
    activation: Callable[[Tensor], Tensor]

    def __init__(
        self,
        dim: int,
        prompts: int = 1600,
        prompt_std: float = 0.0,
        projections: Literal["v", "qkv"] = "v",
        svd: Literal["none", "top_k", "soft"] = "none",
        svd_k: int = 16,
        svd_threshold: float = 0.5,
        branch_input: Literal["R", "R+X"] = "R",
        activation: Literal["silu", "sigmoid"] = "silu",
        filter: Literal["high_1d", "high_2d", "low_2d", "amplitude_2d"] = "high_1d",
        filter_cutoff: float = 0.2,
        fourier_branch: bool = True,
    ) -> None:
        super().__init__()
        group = "model.backbone.adapter"
        require_not_negative(group, prompts=prompts, prompt_std=prompt_std)
        require_positive(group, svd_k=svd_k, svd_threshold=svd_threshold)
        require_fraction(group, svd_threshold=svd_threshold, filter_cutoff=filter_cutoff)
        self.svd = {"none": None, "top_k": TopK(svd_k), "soft": SoftThreshold(svd_threshold)}[svd]
        self.filter, self.filter_cutoff, self.fourier_branch = filter, filter_cutoff, fourier_branch
        self.activation = _sigmoid if activation == "sigmoid" else F.silu
        self.reads_tokens = branch_input == "R+X" or not prompts
        self.projects_keys = projections == "qkv" and prompts > 0
        # What an ablation leaves out has no weights, since DDP waits for every weight's gradient.
        start = torch.zeros(prompts, dim).normal_(std=prompt_std)
        self.prompts = nn.Parameter(start) if prompts else start
        self.alpha = nn.Parameter(torch.tensor(1e-3))
        if fourier_branch:
            self.beta = nn.Parameter(torch.tensor(1e-3))
        self.delta = nn.Parameter(torch.tensor(1.0))
        if prompts:
            self.value, self.out = Linear(dim, dim), Linear(dim, dim)
        self.main = Linear(dim, dim)
        if fourier_branch:
            self.down, self.up = Linear(dim, dim // 16), Linear(dim // 16, dim)
        if self.projects_keys:
            self.query, self.key = Linear(dim, dim, bias=False), Linear(dim, dim, bias=False)
        self._note_ties()
        self.register_load_state_dict_post_hook(Cauvis._note_ties)

    def forward(self, x: Tensor, grid: tuple[int, int] | None = None) -> Tensor:
        """Patch tokens [B, N, C] give the same shape. Their grid is square unless it is given."""
        r = x
        if len(self.prompts):
            q, k = x, self.prompts
            if self.projects_keys:
                q, k = self.query(q), self.key(k)
            scores = q @ k.T / math.sqrt(x.shape[-1])
            if self.svd:
                scores = self.svd(scores)
            r = self.out(scores.softmax(-1) @ self.value(self.prompts))
            if self.reads_tokens:
                r = r + x

        y = self.delta * x + self.alpha * self.activation(self.main(r))
        if self.fourier_branch:
            u = self.activation(self.up(self.down(r))).float()
            if self.filter == "high_1d":
                f = high_pass(u) + u
            else:
                side = math.isqrt(x.shape[1])
                f = grid_filter(self.filter, self.filter_cutoff, grid or (side, side), x.device)(u)
            y = y + self.beta * f
        return y

    def bind(self, grid: tuple[int, int]) -> Callable[[Tensor], Tensor]:
        """The fast form of `forward`, which computes what all blocks share only once."""
        if type(self).forward is not Cauvis.forward:  # A subclass has changed the formula.
            return functools.partial(self, grid=grid)
        bind = self.bind_branches
        if self.filter == "high_1d":
            branches = bind(grid)
        else:  # Behind a 2D filter the biases' gradients nearly cancel, and bf16 would swamp them.
            in_float32 = torch.autocast(self.alpha.device.type, enabled=False)
            branches = in_float32(in_float32(bind)(grid))
        return lambda x: (x * self.delta).add_(branches(x).total)

    def bind_branches(self, grid: tuple[int, int]) -> Callable[[Tensor], Branches]:
        """The function from patch tokens [B, N, C] to the terms that are added to them."""
        device = self.alpha.device
        entries = [self.main, self.down] if self.fourier_branch else [self.main]
        in_2d = self.filter != "high_1d"
        filter_ = grid_filter(self.filter, self.filter_cutoff, grid, device) if in_2d else high_pass
        if not in_2d and torch.compiler.is_exporting():
            filter_ = high_pass_product(grid[0] * grid[1], device)

        def finish(parts: list[Tensor], x: Tensor | None) -> Branches:
            """`parts` are R after each branch's first layer."""
            if x is not None and self.reads_tokens:
                parts = [r + linear(x, e.weight) for r, e in zip(parts, entries, strict=True)]
            m = self.activation(parts[0]).float()
            if not self.fourier_branch:
                return Branches(main := self.alpha * m, main)
            narrow = parts[1].expand(*parts[1].shape[:-2], grid[0] * grid[1], -1)
            u = self.activation(self.up(narrow)).float()
            main, filtered = self.alpha * m, filter_(u)
            fourier = self.beta * (filtered if in_2d else filtered + u)
            return Branches(main + fourier, main, fourier, u, filtered)

        def fold(prompts: Tensor) -> list[Tensor]:
            """Attention's rows sum to 1, so the linear maps after it may as well come before it."""
            r = self.out(self.value(prompts))
            return [entry(r) for entry in entries]

        if not len(self.prompts):
            return lambda x: finish([entry.bias for entry in entries], x)
        if not self.tied:
            values, keys = fold(self.prompts), self.keys()

            def attend(x: Tensor) -> Branches:
                weights = self.attention(x, keys).weights
                return finish([linear(weights, part.T) for part in values], x)

            return attend

        # Attention over equal prompts is uniform, so every token, image and block gets the same R.
        # The mean gives each row the gradient that it has in `forward`, which matters, as
        # that is smaller than Adam's ε.
        with torch.autocast(device.type, enabled=False):
            mean = self.prompts.mean(0, keepdim=True)
            if self.projects_keys:  # Their gradient is zero, but they must get it.
                mean = mean + 0 * self.query(self.key(mean))
            values = fold(mean)
            if self.reads_tokens:
                return lambda x: finish(values, x)
            constant = finish(values, None)
            constant = constant._replace(total=constant.total[None].contiguous())
        return lambda _: constant

    def keys(self) -> Tensor:
        """The keys [P, C], with the queries' projection and the scale folded in."""
        keys = self.key(self.prompts) @ self.query.weight if self.projects_keys else self.prompts
        return keys / keys.shape[1] ** 0.5

    def attention(self, x: Tensor, keys: Tensor) -> Attention:
        """The attention of patch tokens [B, N, C] to the prompts."""
        scores = linear(x, keys)
        after_svd = self.svd(scores) if self.svd else scores
        return Attention(scores, after_svd, after_svd.softmax(-1))

    def remarks(self) -> list[str]:
        unused = []
        if self.tied and len(self.prompts):
            if self.svd or self.projects_keys:
                unused.append("svd and projections do nothing to equal prompts; set prompt_std")
            if self.filter != "high_1d" and self.fourier_branch and not self.reads_tokens:
                unused.append("the 2D filter gets a constant; set prompt_std or branch_input")
        elif isinstance(self.svd, TopK) and 0 < len(self.prompts) <= self.svd.k:
            unused.append("top_k keeps every singular value; set svd_k under prompts")
        return [f"model.backbone.adapter: {text}" for text in unused]

    def after_step(self) -> None:
        # An all-reduce sums different rows in different orders, so equal rows would drift apart.
        if self.tied:
            self.prompts.data[1:] = self.prompts.data[:1]

    def _note_ties(self, *_: object) -> None:
        self.tied = bool((self.prompts == self.prompts[:1]).all())


def _sigmoid(x: Tensor) -> Tensor:
    """In float32: around ½, bf16's steps are as large as the detail that the filter keeps."""
    return x.float().sigmoid()
