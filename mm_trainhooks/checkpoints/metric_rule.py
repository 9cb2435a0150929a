"""Whether more of a metric is better, from the whole words of its name."""
from __future__ import annotations

import re

# mIoU is m, IoU; top1_error is top, error; APs and F1 stay whole.
_WORD = re.compile(r'IoU|A[PR][sml](?![a-z])|[fF]1(?!\d)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+')
_FAULT = re.compile(r'loss(es)?|err(ors?)?|errs')
_LESS = re.compile(r'n?r?mse|[sw]?mape|mae|m?a[tsova]e|(min)?[af]de|epe|nme|fid|lpips|perplexity')
_GREATER = re.compile(r'[ma]?(acc|accuracy|iou|dice|precision|recall|fscore|f1)|m?ap[hsml]|ap|'
                      r'ar[sml]?|auc|auroc|nds|psnr|ssim|amota|mota|pq')


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def rule_for(metric: str) -> str | None:
    """`'greater'`, `'less'`, or None if the name says neither or both."""
    prefix, _, name = metric.rpartition('/')
    words = _words(name)
    if not words:
        return None
    if words[0] == 'loss' or _FAULT.fullmatch(words[-1]):
        return 'less'  # loss_iou, top1_error
    # In bbox_map_50 it is mAP. In map_ade and map_chamfer it is the map.
    if [word for word in words if len(word) > 1][-1:] == ['map']:
        words.append('ap')
    less = any(_FAULT.fullmatch(word) or _LESS.fullmatch(word) for word in words)
    greater = any(map(_GREATER.fullmatch, words)) or (
        not less and any(word in ('top', 'topk') for word in words))
    if less == greater or (greater and any(map(_FAULT.fullmatch, _words(prefix)))):
        return None
    return 'less' if less else 'greater'
