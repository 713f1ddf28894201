"""TRAM and LTMP, two baselines that prune a ViT's tokens. See docs/guides/image-pruning.md."""

from typing import Any, NamedTuple

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

TEMPERATURE = 0.1
FIRST_MERGE_THRESHOLD = 0.9


class Tokens(NamedTuple):
    """A batch's N tokens, with what token pruning tracks for each.

    Fields are (B, N) unless marked otherwise. A dropped token has size 0, if it is still in the
    tensors at all.
    """

    x: Tensor  # (B, N, C)
    size: Tensor  # how many patches it stands for
    lit: Tensor  # how much retina it stands for
    alive: Tensor  # 1 until it is dropped or merged into another, and then 0
    score: Tensor  # TRAM's score, summed over the blocks so far
    work: Tensor  # (B,) LTMP's multiplications so far
    tapped: tuple[Tensor, ...] = ()  # (B, N, C) each, the tokens as they were after earlier blocks

    def mean(self, x: Tensor, weight: Tensor, prefix: int) -> Tensor:
        """Return the (B, C) weighted mean of `x`, without its first `prefix` tokens."""
        weight = weight[:, prefix:, None]
        return (x[:, prefix:] * weight).sum(1) / weight.sum(1).clamp(min=1e-6)

    def take(self, places: Tensor) -> "Tokens":
        """Keep only the tokens at these (B, M) indices."""
        wide = places[..., None].expand(-1, -1, self.x.shape[-1])
        x, *tapped = (part.gather(1, wide) for part in (self.x, *self.tapped))
        size, lit, alive, score = (part.gather(1, places) for part in self[1:5])
        return Tokens(x, size, lit, alive, score, self.work, tuple(tapped))


def embed(vit: Any, x: Tensor, lit: Tensor) -> Tokens:
    """Turn pictures and their retina masks into the tokens that enter a ViT's first block."""
    x = vit.norm_pre(vit._pos_embed(vit.patch_embed(x)))
    lit = nn.functional.avg_pool2d(lit, vit.patch_embed.patch_size).flatten(1)
    lit = nn.functional.pad(lit, (vit.num_prefix_tokens, 0))
    ones = torch.ones_like(lit)
    return Tokens(x, ones, lit, ones, ones * 0, ones[:, 0] * 0)


def is_plain_vit(backbone: Any) -> bool:
    """Return whether a backbone has the standard ViT blocks that `Reducer` can run."""
    return (
        type(backbone) is VisionTransformer
        and backbone.global_pool in ("token", "avg")
        and all(type(b) is Block and type(b.attn) is Attention for b in backbone.blocks)
        and all(getattr(block.attn, "gate", None) is None for block in backbone.blocks)
    )


class Reducer(nn.Module):
    """Runs a block, and drops tokens between its attention and its MLP."""

    def __init__(self, vit: Any, share: float) -> None:
        super().__init__()
        self.depth, self.prefix, self.share = len(vit.blocks), vit.num_prefix_tokens, share
        self.compact = True  # if not, dropped tokens keep their places, with the same result

    def forward(self, index: int, block: Any, tokens: Tokens) -> Tokens:
        x, layer = tokens.x, block.attn
        qkv = layer.qkv(block.norm1(x)).unflatten(-1, (3, layer.num_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        q, k = layer.q_norm(q), layer.k_norm(k)
        weights = (q * layer.scale @ k.mT).softmax(-1)
        if not (self.compact and isinstance(self, Tram)):  # the same as adding log(size) to logits
            weights = weights * tokens.size[:, None, None]
            weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
        attended = layer.proj(layer.norm((weights @ v).transpose(1, 2).flatten(2)))
        tokens = self.reduce(index, tokens._replace(x=x + block.ls1(attended)), weights, k)
        return tokens._replace(x=tokens.x + block.ls2(block.mlp(block.norm2(tokens.x))))

    def reduce(self, index: int, tokens: Tokens, weights: Tensor, keys: Tensor) -> Tokens:
        """Drop or merge tokens after the attention of block `index`.

        `weights` is the attention (B, heads, N, N), and `keys` is (B, heads, N, C / heads).
        """
        raise NotImplementedError


class Tram(Reducer):
    """TRAM (Marchetti et al., 2025), which keeps the patches that central patches attend to.

    A patch is central if it receives much attention. At each of three blocks, `share` of the
    remaining patches are kept.
    """

    def __init__(self, vit: Any, share: float) -> None:
        super().__init__(vit, share)
        self.kept, count = {}, vit.patch_embed.num_patches
        for index in sorted({self.depth * quarter // 4 for quarter in (1, 2, 3)}):
            count = self.kept[index] = max(1, int(count * share))  # blocks 4, 7 and 10 of 12

    def reduce(self, index: int, tokens: Tokens, weights: Tensor, keys: Tensor) -> Tokens:
        if index > max(self.kept):
            return tokens
        first = self.prefix
        A = weights.detach()[:, :, first:, first:].amax(1) * tokens.alive[:, first:, None]
        gained = (index + 1) / self.depth * (A.sum(1)[:, None] @ A)[:, 0]
        tokens = tokens._replace(score=tokens.score + nn.functional.pad(gained, (first, 0)))
        if index not in self.kept:
            return tokens
        rank = nn.functional.pad((tokens.score * tokens.alive)[:, first:], (first, 0), value=1e30)
        places = rank.topk(first + self.kept[index]).indices.sort().values
        if self.compact:
            return tokens.take(places)
        alive = torch.zeros_like(tokens.alive).scatter(1, places, 1.0)
        return tokens._replace(size=alive, alive=alive, lit=tokens.lit * alive)


class Ltmp(Reducer):
    """LTMP (Bonnaerens and Dambre, arXiv 2307.10780), which merges and prunes tokens.

    Each block learns two thresholds: one on the similarity at which tokens merge, and one on the
    attention that a token must receive to be kept. `share` is the target share of the work.
    """

    def __init__(self, vit: Any, share: float) -> None:
        super().__init__(vit, share)
        self.merge = nn.Parameter(torch.full((self.depth,), FIRST_MERGE_THRESHOLD))
        self.prune = nn.Parameter(torch.zeros(self.depth))
        self.width, self.hidden = vit.embed_dim, vit.blocks[0].mlp.fc1.out_features
        everything = self.prefix + vit.patch_embed.num_patches
        self.full_work = self.depth * self._work(everything, everything)

    def _work(self, attending: Any, left: Any) -> Any:
        """Count a block's multiplications, given the tokens in its attention and in its MLP."""
        width = self.width
        return 4 * attending * width**2 + 2 * attending**2 * width + 2 * left * width * self.hidden

    def reduce(self, index: int, tokens: Tokens, weights: Tensor, keys: Tensor) -> Tokens:
        x, size, lit, alive = tokens[:4]
        with torch.no_grad():
            present = alive > 0.5
            position = present.long().cumsum(1) - 1
            patch = present & (position >= self.prefix)
            unit = nn.functional.normalize(keys.mean(1), dim=-1)
            odd = patch & (position % 2 == 1)
            similarity, partner = (unit @ unit.mT).masked_fill(~odd[:, None], -9).max(-1)
            received = (weights.mean(1) * present[..., None]).sum(1) / present.sum(1, keepdim=True)

        merges = _hard_threshold(similarity, self.merge[index]) * (patch & ~odd)
        survives = torch.where(patch, _hard_threshold(received, self.prune[index]), 1.0)
        moved = size * merges
        gained = torch.zeros_like(size).scatter_add(1, partner, moved)
        wide = partner[..., None].expand_as(x)
        merged_in = torch.zeros_like(x).scatter_add(1, wide, x * moved[..., None].to(x))
        x = x + (merged_in - x * gained[..., None]) / (size + gained).clamp(min=1)[..., None]
        size = (size - moved + gained) * survives
        lit = (lit * (1 - merges)).scatter_add(1, partner, lit * merges) * survives
        left = alive * (1 - merges) * survives
        work = tokens.work + self._work(alive.sum(1), left.sum(1))
        tokens = Tokens(x, size, lit, left, tokens.score, work, tokens.tapped)
        if self.compact and len(x) == 1:  # in a batch, images keep different numbers of tokens
            return tokens.take((left[0] > 0.5).nonzero().T)
        return tokens


def _hard_threshold(score: Tensor, threshold: Tensor) -> Tensor:
    """Return 1 where the score reaches the threshold and else 0, with a sigmoid's gradient."""
    soft = ((score - threshold) / TEMPERATURE).sigmoid()
    return (score >= threshold).to(soft) + (soft - soft.detach())


REDUCERS: dict[str, type[Reducer]] = {"tram": Tram, "ltmp": Ltmp}
