"""Nets with something wrong in their gradients, and healthy ones that look as if they had."""
from torch import nn

from . import toy


class Plain(toy.Net):
    def forward(self, x, y):
        return {'loss_cls': nn.functional.cross_entropy(self.head(self.backbone(x)), y)}
