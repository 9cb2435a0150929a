"""The stock configs, chosen for what their hooks, heads and pipelines remember.

All train for 3 epochs of 4 iterations, and switches are moved to the second epoch.
"""
from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Model:
    name: str
    toolbox: str
    config: str
    changes: dict = field(default_factory=dict)  # see shrinking._change
    hooks: tuple = ()  # stock hooks of the toolbox, which this config doesn't have
    narrower: int = 16  # divides channels
    smaller: int = 10  # divides picture sizes
    validates: bool = False
    ranks: int = 1
    # Before the switch, in its epoch, at that epoch's validation, and in the next epoch.
    stops: tuple = (3, 6, 8, 10)
    switch: str = ''  # what the log says when it happens
    inexact: str = ''  # what the warning must name, for a model that cannot resume exactly


_NO_SWITCH = (3, 8)
_POINTS = [0, -12.8, -3, 25.6, 12.8, 1]
_YOLO = {'widen_factor': 0.125}
_OFTEN = {'Blur.p': 0.5, 'MedianBlur.p': 0.5}
_FEW_PROPOSALS = {'num': 16}
_NO_PICTURES = {'custom_hooks': []}  # its VisualizationHook needs a validation set

MODELS = [
    Model('Dynamic R-CNN', 'mmdet', 'dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco',
          {**_FEW_PROPOSALS, 'update_iter_interval': 4, 'iou_topk': 2, 'beta_topk': 2,
           'initial_iou': 0.1}, validates=True),
    Model('YOLOX', 'mmdet', 'yolox/yolox_s_8xb8-300e_coco',
          {'widen_factor': 0.0625, 'num_last_epochs': 1, 'BatchSyncRandomResize.interval': 4,
           'random_size_range': (64, 160)},
          narrower=8, validates=True, switch='No mosaic and mixup aug now'),
    Model('RTMDet', 'mmdet', 'rtmdet/rtmdet_tiny_8xb32-300e_coco',
          {'widen_factor': 0.0625, 'switch_epoch': 1},
          narrower=6, stops=(3, 6), switch='Switch pipeline now', inexact='CachedMosaic'),
    Model('TOOD', 'mmdet', 'tood/tood_r50_fpn_1x_coco',
          {'initial_epoch': 1, 'TOODHead.norm_cfg': dict(type='GN', num_groups=2),
           'TOODHead.stacked_convs': 2}),
    Model('DDQ DETR', 'mmdet', 'ddq/ddq-detr-4scale_r50_8xb2-12e_coco',
          {'num_layers': 2, 'num_queries': 10, 'num_dn_queries': 4, 'num_groups': 2,
           'DDQDETRHead.embed_dims': 16}, stops=_NO_SWITCH, validates=True),
    Model('Soft Teacher', 'mmdet',
          'soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco',
          {**_FEW_PROPOSALS, 'source_ratio': [1, 1], 'pseudo_label_initial_score_thr': 0.01,
           'std': [58.0] * 3}, smaller=16, stops=_NO_SWITCH),
    Model('PointPillars', 'mmdet3d',
          'pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class',
          {'point_cloud_range': _POINTS, 'voxel_size': [0.4, 0.4, 4], 'output_shape': [64, 64],
           'max_num_points': 8, 'layer_nums': [1, 1, 1], 'times': 1,
           'ranges': [[0, -12.8, -1.6, 25.6, 12.8, -1.6]] * 3, 'KittiDataset.indices': 8,
           'sample_groups': dict(Car=5, Pedestrian=3, Cyclist=3)},
          hooks=(dict(type='DisableObjectSampleHook', disable_after_epoch=1),),
          smaller=1, switch='Disable ObjectSample'),
    Model('EMANet', 'mmseg', 'emanet/emanet_r50-d8_4xb2-80k_cityscapes-512x1024',
          {'num_bases': 4, 'Resize.keep_ratio': False}, smaller=16,
          stops=_NO_SWITCH, validates=True),
    Model('SegFormer', 'mmseg', 'segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512',
          {'num_layers': [1] * 4, 'embed_dims': 2, 'SegformerHead.in_channels': [2, 4, 10, 16]},
          smaller=8, stops=_NO_SWITCH),
    Model('SegNeXt', 'mmseg', 'segnext/segnext_mscan-t_1xb16-adamw-160k_ade20k-512x512',
          {'depths': [1] * 4, 'rand_init': False}, narrower=1, smaller=8, stops=_NO_SWITCH),
    Model('MoCo v2', 'mmpretrain', 'mocov2/mocov2_resnet50_8xb32-coslr-200e_in1k',
          {'queue_len': 10}, smaller=4, stops=_NO_SWITCH),
    Model('DenseCL', 'mmpretrain', 'densecl/densecl_resnet50_8xb32-coslr-200e_in1k',
          {'queue_len': 10}, hooks=(dict(type='DenseCLHook', start_iters=5),), smaller=4),
    *(Model(name, 'mmpretrain', 'swav/swav_resnet50_8xb32-mcrop-coslr-200e_in1k-224px-96px',
            {'epoch_queue_starts': 1, 'queue_length': 4, 'frozen_layers_cfg': dict(prototypes=5),
             'SwAVLoss.num_prototypes': 10, 'SwAVNeck.norm_cfg': dict(type='BN1d'),
             'batch_size': 2 // ranks}, smaller=4, ranks=ranks, stops=stops)
      for name, ranks, stops in (('SwAV', 1, Model.stops), ('SwAV on two ranks', 2, (2, 6)))),
    Model('BYOL', 'mmpretrain', 'byol/byol_resnet50_16xb256-coslr-200e_in1k',
          smaller=4, stops=_NO_SWITCH),
    Model('SimSiam', 'mmpretrain', 'simsiam/simsiam_resnet50_8xb32-coslr-100e_in1k',
          smaller=4, stops=_NO_SWITCH),
    Model('ConvNeXt', 'mmpretrain', 'convnext/convnext-tiny_32xb128_in1k',
          {'arch': dict(depths=[1] * 4, channels=[8, 8, 8, 48]), 'CosineAnnealingLR.end': 300},
          hooks=(dict(type='SwitchRecipeHook', schedule=[dict(
              action_epoch=2, batch_augments=None,
              loss=dict(type='LabelSmoothLoss', label_smooth_val=0.3, mode='original'),
              train_pipeline=[dict(type='LoadImageFromFile'),
                              dict(type='RandomResizedCrop', scale=64),
                              dict(type='PackInputs')])]),),
          smaller=7, validates=True, switch='Switch loss'),
    Model('ResNet with precise BN', 'mmpretrain', 'resnet/resnet50_8xb32-coslr-preciseBN_in1k',
          {'num_samples': 4}, smaller=4, stops=_NO_SWITCH, validates=True),
    Model('YOLOX of mmyolo', 'mmyolo', 'yolox/yolox_s_fast_8xb8-300e_coco',
          {**_YOLO, 'num_last_epochs': 1, 'YOLOXBatchSyncRandomResize.interval': 4,
           'random_size_range': (64, 160)}, narrower=1, switch='recreate the dataloader'),
    Model('YOLOv5', 'mmyolo', 'yolov5/yolov5_n-v61_syncbn_fast_8xb16-300e_coco',
          {**_YOLO, **_OFTEN, 'num_workers': 2, 'YOLOv5ParamSchedulerHook.warmup_mim_iter': 5,
           'YOLOv5ParamSchedulerHook.warmup_epochs': 1}, narrower=1),
    Model('YOLOv8', 'mmyolo', 'yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco',
          {**_YOLO, **_OFTEN, 'switch_epoch': 1}, narrower=1, switch='Switch pipeline now'),
    Model('RTMPose', 'mmpose',
          'body_2d_keypoint/rtmpose/coco/rtmpose-t_8xb256-420e_coco-256x192',
          {'widen_factor': 0.0625, 'switch_epoch': 1, 'input_size': (64, 64), 's': 8,
           'in_featuremap_size': (2, 2)}, narrower=6, switch='Switch pipeline now'),
    Model('RTMO', 'mmpose', 'body_2d_keypoint/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640',
          {'CSPDarknet.widen_factor': 0.0625, 'num_last_epochs': 1, 'channels_per_group': 4,
           's': 16, 'num_bins': (24, 32), 'random_size_range': (64, 128),
           'epoch_attributes': {1: {'proxy_target_cc': True, 'loss_mle.loss_weight': 5.0}}},
          narrower=8, switch='Recreated the dataloader'),
    Model('CycleGAN', 'mmagic', 'cyclegan/cyclegan_lsgan-resnet-in_1xb1-80kiters_facades',
          {**_NO_PICTURES, 'num_blocks': 1, 'CycleGAN.buffer_size': 4}, smaller=8,
          stops=_NO_SWITCH),
    *(Model(name, 'mmagic', 'lsgan/lsgan_lsgan-archi_lr1e-4-1xb64-10Mimgs_lsun-bedroom-128x128',
            {'output_scale': 64, 'input_scale': 64}, smaller=2, ranks=ranks, stops=_NO_SWITCH)
      for name, ranks in (('LSGAN', 1), ('LSGAN on two ranks', 2))),
    Model('CAIN', 'mmagic', 'cain/cain_g1b32_1xb5_vimeo90k-triplet',
          {'CAINNet.num_block_groups': 1, 'CAINNet.num_block_layers': 1, 'CAINNet.depth': 2,
           'patience': 0, 'ReduceLR.threshold': 0.9, 'CheckpointHook.out_dir': None,
           'val_evaluator': [dict(type='MAE'), dict(type='PSNR')]},
          smaller=8, stops=_NO_SWITCH, validates=True),
    Model('PGGAN', 'mmagic', 'pggan/pggan_8xb4-12Mimgs_celeba-cropped-128x128',
          {'custom_hooks': [dict(type='PGGANFetchDataHook')], 'out_scale': 16, 'in_scale': 16,
           'nkimgs_per_scale': {'4': 0.008, '8': 0.008, '16': 1}, 'transition_kimgs': 0.004,
           'gpu_samples_per_scale': {'4': 4, '8': 2, '16': 2}, 'Resize.scale': (16, 16),
           'PGGANGenerator.max_channels': 16, 'PGGANDiscriminator.max_channels': 16},
          narrower=32, stops=(3, 6), inexact='loader'),
]
