"""Cauvis, the one adapter that all blocks of the ViT share, as its authors' code computes it.

R  = Linear(softmax(X Pᵀ / √C) · Linear(P))
m  = SiLU(Linear(R))
u  = SiLU(Linear(Linear(R)))
X' = δ·X + α·m + β·(high_pass(u) + u)
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cauvis_lit.backbone.interfaces import Adapter
from cauvis_lit.errors import require_not_negative, require_positive
from cauvis_lit.layers.linear import Linear, linear


class Cauvis(Adapter):
    """Tokens attend to learned prompts; a plain and a Fourier branch add the result to them.

    Args:
        dim: The ViT's width.
        prompts: How many prompts.
        prompt_std: The deviation of the prompts at the start. At 0 they are equal, and stay so.
    """

    def __init__(self, dim: int, prompts: int = 1600, prompt_std: float = 0.0) -> None:
        super().__init__()
        require_positive("model.backbone.adapter", prompts=prompts)
        require_not_negative("model.backbone.adapter", prompt_std=prompt_std)
        self.prompts = nn.Parameter(torch.zeros(prompts, dim).normal_(std=prompt_std))
        self.alpha = nn.Parameter(torch.tensor(1e-3))
        self.beta = nn.Parameter(torch.tensor(1e-3))
        self.delta = nn.Parameter(torch.tensor(1.0))
        self.value = Linear(dim, dim)
        self.out = Linear(dim, dim)
        self.main = Linear(dim, dim)
        self.down = Linear(dim, dim // 16)
        self.up = Linear(dim // 16, dim)
        self._note_ties()
        self.register_load_state_dict_post_hook(Cauvis._note_ties)

    def bind(self, grid: tuple[int, int]) -> Callable[[Tensor], Tensor]:
        """Patch tokens [B, N, C] in, the same shape out."""
        if not self.tied:
            values, keys = self._values(self.prompts), self.prompts / self.prompts.shape[1] ** 0.5

            def attend(x: Tensor) -> Tensor:
                attention = linear(x, keys).softmax(-1)
                term = self._branches(*(linear(attention, part.T) for part in values))
                return torch.addcmul(term, x, self.delta)

            return attend

        # Attention over equal prompts is uniform, so every image and block gets the same term.
        # The mean gives each row the gradient that it has in the long form, which matters, as
        # that is smaller than Adam's ε.
        with torch.autocast(self.prompts.device.type, enabled=False):
            main, narrow = self._values(self.prompts.mean(0, keepdim=True))
            term = self._branches(main, narrow.expand(grid[0] * grid[1], -1))
        return lambda x: torch.addcmul(term, x, self.delta)

    def after_step(self) -> None:
        # Ranks add up different parts of a gradient in different orders, which would part the rows.
        if self.tied:
            self.prompts.data[1:] = self.prompts.data[0]

    def _note_ties(self, *_: object) -> None:
        self.tied = bool((self.prompts == self.prompts[0]).all())

    def _values(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Each prompt as both branches see it.

        Attention's rows sum to 1, so the linear maps that follow it may as well come before it.
        """
        r = self.out(self.value(prompts))
        return self.main(r), self.down(r)

    def _branches(self, main: Tensor, narrow: Tensor) -> Tensor:
        m, u = F.silu(main).float(), F.silu(self.up(narrow)).float()
        return self.alpha * m + self.beta * (high_pass(u) + u)


def high_pass(x: Tensor) -> Tensor:
    """Keep the highest fifth of the frequencies along the tokens of x [..., N, C].

    The tokens are padded to n, a power of two. The published mask keeps the bins from n/2 − w up
    to but without n/2 + w, then takes the real part: bin n/2 − w lacks its mirror, and is halved.
    """
    count = x.shape[-2]
    n = max(2, 1 << (count - 1).bit_length())
    w = int(0.2 * n) // 2
    gain = (torch.arange(n // 2 + 1, device=x.device) - (n // 2 - w - 0.5)).clamp(0, min(w, 1))
    return torch.fft.irfft(torch.fft.rfft(x.mT, n) * gain, n)[..., :count].mT
