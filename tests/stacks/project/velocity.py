"""CenterHead needs boxes with a velocity, which KITTI's lack."""
import torch
from mmdet3d.registry import TRANSFORMS


@TRANSFORMS.register_module()
class StandStill:
    def __call__(self, sample):
        boxes = sample['gt_bboxes_3d']
        sample['gt_bboxes_3d'] = type(boxes)(torch.nn.functional.pad(boxes.tensor, (0, 2)), 9)
        return sample
