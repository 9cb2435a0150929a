# mmdet's Faster R-CNN as a pure-Python config, shrunk for a CPU. It has type=RoIAlign and type=nms.
# ruff: noqa: F403, F405
from mmengine.config import read_base

with read_base():
    from mmdet.configs._base_.datasets.coco_detection import *
    from mmdet.configs._base_.default_runtime import *
    from mmdet.configs._base_.models.faster_rcnn_r50_fpn import *
    from mmdet.configs._base_.schedules.schedule_1x import *

from mm_trainhooks import AutoResumeHook, GradChecker

model.update(
    backbone=dict(depth=18, base_channels=8, init_cfg=None, frozen_stages=-1),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
    rpn_head=dict(in_channels=8, feat_channels=8),
    roi_head=dict(bbox_roi_extractor=dict(out_channels=8),
                  bbox_head=dict(in_channels=8, fc_out_channels=16, num_classes=2)),
    train_cfg=dict(rpn_proposal=dict(nms_pre=20, max_per_img=20)))
train_dataloader.update(num_workers=0, persistent_workers=False, dataset=dict(
    data_root='data/coco/', ann_file='boxes.json', data_prefix=dict(img=''),
    metainfo=dict(classes=('light', 'dark')),
    pipeline=[dict(type=LoadImageFromFile), dict(type=LoadAnnotations, with_bbox=True),
              dict(type=RandomFlip, prob=0.5), dict(type=PackDetInputs)]))
val_cfg = val_dataloader = val_evaluator = test_cfg = test_dataloader = test_evaluator = None
custom_hooks = [dict(type=AutoResumeHook), dict(type=GradChecker)]
randomness = dict(seed=0)
