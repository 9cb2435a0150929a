# A Faster R-CNN for a CPU, as a pure-Python config. RoIAlign and nms don't build from their names.
from mmcv.ops import RoIAlign, nms
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, RandomFlip
from mmdet.models import (
             FasterRCNN,
             ResNet,
)
from mmengine.dataset import DefaultSampler
from torch.optim import SGD

from mm_trainhooks import AutoResumeHook, GradChecker

default_scope = 'mmdet'
stage = dict(assigner=dict(type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.5),
             sampler=dict(type='RandomSampler', num=16, pos_fraction=0.5,
                          add_gt_as_proposals=False), pos_weight=-1)
model = dict(
    type=FasterRCNN,
    data_preprocessor=dict(type='DetDataPreprocessor', mean=[128] * 3, std=[64] * 3,
                           pad_size_divisor=32),
    backbone=dict(type=ResNet, depth=18, base_channels=8, num_stages=1, strides=(1,),
                  dilations=(1,), out_indices=(0,)),
    rpn_head=dict(type='RPNHead', in_channels=8, feat_channels=8, anchor_generator=dict(
        type='AnchorGenerator', scales=[8], ratios=[1.0], strides=[4])),
    roi_head=dict(
        type='StandardRoIHead',
        bbox_roi_extractor=dict(type='SingleRoIExtractor', out_channels=8, featmap_strides=[4],
                                roi_layer=dict(type=RoIAlign, output_size=7)),
        bbox_head=dict(type='Shared2FCBBoxHead', in_channels=8, fc_out_channels=8,
                       num_classes=2)),
    train_cfg=dict(
        rpn=dict(allowed_border=-1, **stage), rcnn=stage,
        rpn_proposal=dict(nms_pre=20, max_per_img=20, min_bbox_size=0,
                          nms=dict(type=nms, iou_threshold=0.7))),
    test_cfg=dict(rpn=None, rcnn=None))
train_dataloader = dict(batch_size=2, sampler=dict(type=DefaultSampler), dataset=dict(
    type=CocoDataset, data_root='data/coco/', ann_file='boxes.json', data_prefix=dict(img=''),
    metainfo=dict(classes=('light', 'dark')),
    pipeline=[dict(type=LoadImageFromFile), dict(type=LoadAnnotations, with_bbox=True),
              dict(type=RandomFlip, prob=0.5), dict(type=PackDetInputs)]))
train_cfg = dict(by_epoch=True, max_epochs=3)
optim_wrapper = dict(optimizer=dict(type=SGD, lr=0.001))
custom_hooks = [dict(type=AutoResumeHook), dict(type=GradChecker)]
randomness = dict(seed=0)
