# mmdet's RetinaNet, shrunk for a CPU, with a pipeline switch and YOLOX's random batch sizes.
_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'
custom_imports = dict(imports=['shims'])
model = dict(
    data_preprocessor=dict(batch_augments=[
        dict(type='BatchSyncRandomResize', random_size_range=(64, 160), interval=3)]),
    backbone=dict(base_channels=8, init_cfg=None, frozen_stages=-1, norm_eval=False),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
    bbox_head=dict(num_classes=2, in_channels=8, feat_channels=8, stacked_convs=1),
    test_cfg=dict(score_thr=0.0, nms_pre=50))
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]
pack = [dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')]
data = dict(data_root='data/coco/', ann_file='boxes.json', data_prefix=dict(img=''),
            metainfo=dict(classes=('light', 'dark')))
train_dataloader = dict(
    batch_size=2, num_workers=2, persistent_workers=True,
    batch_sampler=dict(type='AspectRatioBatchSampler'),
    dataset=dict(**data, pipeline=[*load, dict(type='PhotoMetricDistortion'), *pack]))
val_dataloader = test_dataloader = dict(batch_size=8, num_workers=1, dataset=dict(**data, pipeline=[
    dict(type='LoadImageFromFile'), dict(type='Resize', scale=(96, 96), keep_ratio=True),
    dict(type='PackDetInputs')]))
val_evaluator = test_evaluator = dict(ann_file='data/coco/boxes.json')
train_cfg = dict(max_epochs=3)
custom_hooks = [
    dict(type='mm_trainhooks.AutoResumeHook'),
    dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=[
        *load, dict(type='RandomResize', scale=(96, 96), ratio_range=(0.7, 1.3)), *pack]),
    dict(type='EMAHook', momentum=0.1),
    dict(type='SignalOnCue')]
randomness = dict(seed=0)
