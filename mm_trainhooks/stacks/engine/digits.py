"""The dataset, model and metric of configs/digits.py. Needs mmcv 2 and scikit-learn."""
from __future__ import annotations

from typing import Any, Sequence

import mmcv.transforms  # registers the transforms that the config names
import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS, TRANSFORMS
from sklearn.datasets import load_digits
from torch import nn


@DATASETS.register_module()
class Digits(BaseDataset):
    """Every fifth image is held out."""

    METAINFO = {'classes': tuple('0123456789')}

    def __init__(self, held_out: bool, **kwargs: Any) -> None:
        self.held_out = held_out
        super().__init__(**kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        digits = load_digits()
        return [{'img': (image / 16).astype(np.float32), 'label': int(label)}
                for number, (image, label) in enumerate(zip(digits.images, digits.target))
                if (number % 5 == 0) == self.held_out]


@TRANSFORMS.register_module()
class PackDigit(mmcv.transforms.BaseTransform):
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return {'images': torch.tensor(results['img'])[None], 'labels': results['label'],
                'sample_idx': results['sample_idx']}


@MODELS.register_module()
class DigitsNet(BaseModel):
    def __init__(self, width: int) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
                                 nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

        self.backbone = nn.Sequential(block(1, width), block(width, 2 * width))
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(2 * width * 4 * 4, 10))

    def forward(self, images: torch.Tensor, labels: torch.Tensor, sample_idx: Any = None,
                mode: str = 'tensor') -> Any:
        logits = self.head(self.backbone(images))
        if mode == 'loss':
            return {'loss_cls': nn.functional.cross_entropy(logits, labels)}
        return logits.argmax(1).tolist() if mode == 'predict' else logits


@METRICS.register_module()
class DigitsAccuracy(BaseMetric):
    default_prefix = 'digits'

    def process(self, data_batch: dict[str, Any], data_samples: Sequence[int]) -> None:
        self.results += [guess == label
                         for guess, label in zip(data_samples, data_batch['labels'].tolist())]

    def compute_metrics(self, results: list[bool]) -> dict[str, float]:
        return {'accuracy': 100 * sum(results) / len(results)}
