"""Compare TRAM and LTMP with plain loops over one image's tokens, written from the formulas."""

from dataclasses import replace

import pytest
import torch
from pictures import new_network, random_pixels, unsettle

PIXELS = random_pixels(3, 80)


def reduced(kind, share=0.6):
    network = new_network("test_vit", size=80)
    unsettle(network.backbone)
    network.settings = replace(network.settings, tokens=kind, token_share=share)
    network.add_reducer()
    if kind == "ltmp":
        network.reducer.merge.data[:] = 0.6
        network.reducer.prune.data[:] = 0.035
    return network.eval().requires_grad_(False)


def embedded(network, pixels):
    vit = network.backbone
    return vit._pos_embed(vit.patch_embed(network.intake(pixels[None])[0]))[0]


def attend(block, x, size):
    q, k, v = (
        block.attn.qkv(block.norm1(x)).view(len(x), 3, block.attn.num_heads, -1).permute(1, 2, 0, 3)
    )
    weights = (q @ k.mT / q.shape[-1] ** 0.5 + size.log()).softmax(-1)
    return x + block.ls1(block.attn.proj((weights @ v).transpose(0, 1).flatten(1))), weights, k


def literal_tram(network, pixels):
    x, blocks = embedded(network, pixels), network.backbone.blocks
    carried = torch.zeros(len(x) - 1)
    for number, block in enumerate(blocks, 1):
        x, weights, _ = attend(block, x, torch.ones(len(x)))
        A = weights.amax(0)[1:, 1:]
        d = A.sum(0)
        carried = carried + number / len(blocks) * sum(d[i] * A[i] for i in range(len(A)))
        if number in (2, 4, 5):  # of six blocks
            best = carried.argsort(descending=True)[: int(0.6 * len(carried))]
            x, carried = torch.cat([x[:1], x[1:][best]]), carried[best]
        x = x + block.ls2(block.mlp(block.norm2(x)))
    return network.backbone.norm(x)[0], len(x)


def literal_ltmp(network, pixels):
    x = embedded(network, pixels)
    size = torch.ones(len(x))
    for block in network.backbone.blocks:
        x, weights, keys = attend(block, x, size)
        keys, received, gone = keys.mean(0), weights.mean((0, 1)), set()
        for even in range(2, len(x), 2):
            alike = {
                o: torch.cosine_similarity(keys[even], keys[o], 0) for o in range(1, len(x), 2)
            }
            if alike[odd := max(alike, key=alike.get)] >= 0.6:
                x[odd] = (size[odd] * x[odd] + size[even] * x[even]) / (size[odd] + size[even])
                size[odd] += size[even]
                gone.add(even)
        left = [i for i in range(len(x)) if i == 0 or (i not in gone and received[i] >= 0.035)]
        x, size = x[left], size[left]
        x = x + block.ls2(block.mlp(block.norm2(x)))
    return network.backbone.norm(x)[0], len(x)


@pytest.mark.parametrize(("kind", "literal"), [("tram", literal_tram), ("ltmp", literal_ltmp)])
def test_removed_and_masked_tokens_both_match_the_literal_method(kind, literal):
    network = reduced(kind)
    features, counts = zip(*(literal(network, pixels) for pixels in PIXELS), strict=True)
    assert 1 < max(counts) < 26
    for pixels, expected, count in zip(PIXELS, features, counts, strict=True):
        found, tokens = network.by_tokens(pixels[None])
        torch.testing.assert_close(found[0], expected)
        assert tokens.x.shape[1] == count
    network.reducer.compact = False
    torch.testing.assert_close(network.pooled(PIXELS), torch.stack(features))


def test_keeping_every_token_changes_nothing():
    network = reduced("tram", 1.0)
    torch.testing.assert_close(network.pooled(PIXELS), network.backbone(network.intake(PIXELS)[0]))


def test_ltmps_work_falls_with_a_lower_merge_or_a_higher_prune_threshold():
    network = reduced("ltmp")
    network.reducer.requires_grad_(True)
    network.by_tokens(PIXELS)[1].work.sum().backward()
    assert (network.reducer.merge.grad > 0).all()
    assert (network.reducer.prune.grad < 0).all()
