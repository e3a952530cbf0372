"""Choosing test tokens whose routing no reasonable rounding can change."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from families import Dims

TOKENS, POOL = 24, 4096  # how many tokens a layer keeps, and of how many
LOGIT_SLACK = 0.05  # every router logit may be off by this much...
SCORE_SLACK = 0.004  # ...and every sigmoid or sqrt-softplus score by this much more


def _bounds(score: str, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The lowest and highest selection score that each expert can have within the slack."""
    if score == "softmax" and bias is None:  # only the order of the logits matters
        return logits - LOGIT_SLACK, logits + LOGIT_SLACK
    if score == "softmax":  # numerator and denominator may move in opposite directions
        factor = torch.tensor(2 * LOGIT_SLACK).exp()
        return logits.softmax(-1) / factor + bias, logits.softmax(-1) * factor + bias
    fn = torch.sigmoid if score == "sigmoid" else lambda z: F.softplus(z).sqrt()
    return fn(logits - LOGIT_SLACK) - SCORE_SLACK + bias, fn(logits + LOGIT_SLACK) + SCORE_SLACK + bias


def _separated(low: Tensor, high: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Whether the best `count` entries beat the rest in the worst case, and which they are."""
    worst, best = low.topk(count)
    return worst[:, -1] > high.scatter(1, best, -torch.inf).amax(1), best


def stable(score: str, logits: Tensor, bias: Tensor | None, d: Dims, jitter: float) -> Tensor:
    """Mask of tokens with wide margins at every discrete decision the router makes."""
    if score == "sparsemixer":
        ranked = logits.sort(descending=True).values
        ok = (ranked[:, :2] - ranked[:, 1:3] > 2 * LOGIT_SLACK).all(1)
        for rank in (0, 1):  # no rival may sit near the edge of the band
            top, rivals = ranked[:, rank : rank + 1], ranked[:, rank + 1 :]
            edge = top - rivals - 2 * jitter * torch.maximum(rivals.abs(), top)
            ok &= (edge.abs() > 2 * LOGIT_SLACK * (1 + jitter)).all(1)
        return ok
    low, high = _bounds(score, logits, bias)
    ok = torch.ones(len(logits), dtype=torch.bool)
    if d.groups > 1:
        leaders = 1 if bias is None else 2
        group_low, group_high = (s.unflatten(1, (d.groups, -1)).topk(leaders).values.sum(-1) for s in (low, high))
        ok, kept = _separated(group_low, group_high, d.top_groups)
        dropped = torch.ones_like(group_low, dtype=torch.bool).scatter(1, kept, False)
        low, high = (
            s.masked_fill(dropped.repeat_interleave(d.experts // d.groups, 1), -torch.inf) for s in (low, high)
        )
        if bias is not None:  # references mask with 0 or with -inf; keep to where they agree
            ok &= low.topk(d.top_k).values[:, -1] > 0
    return ok & _separated(low, high, d.top_k)[0]


def pick(usable: Tensor, expert_ids: Tensor, count: int) -> list[int]:
    """Take `count` usable tokens, first those that reach an expert not yet reached."""
    candidates = usable.nonzero().flatten().tolist()
    if len(candidates) < count:
        raise RuntimeError(f"only {len(candidates)} tokens have wide routing margins")
    chosen: list[int] = []
    reached: set[int] = set()
    for token in candidates:
        experts = set(expert_ids[token].tolist())
        if len(chosen) < count and not experts <= reached:
            chosen.append(token)
            reached |= experts
    return sorted(chosen + [t for t in candidates if t not in chosen][: count - len(chosen)])
