# configs/pointpillars_kitti.py, shrunk for a CPU, with all that hides state in mmdet3d 1.4.
_base_ = '../../../configs/pointpillars_kitti.py'
custom_imports = dict(imports=['shims'])
custom_hooks = [*_base_.custom_hooks,  # noqa: F821
                dict(type='DisableObjectSampleHook', disable_after_epoch=1),
                dict(type='SignalOnCue')]
root = 'data/modern/'
pcr = [0, -12.8, -3, 25.6, 12.8, 1]
vs = [0.4, 0.4, 4]
model = dict(
    data_preprocessor=dict(
        voxel_layer=dict(max_num_points=8, point_cloud_range=pcr, voxel_size=vs)),
    voxel_encoder=dict(feat_channels=[8], point_cloud_range=pcr, voxel_size=vs),
    middle_encoder=dict(in_channels=8, output_shape=[64, 64]),
    backbone=dict(in_channels=8, layer_nums=[1, 1, 1], out_channels=[8, 8, 8]),
    neck=dict(in_channels=[8, 8, 8], out_channels=[8, 8, 8]),
    bbox_head=dict(in_channels=24, feat_channels=24, anchor_generator=dict(
        ranges=[[0, -12.8, z, 25.6, 12.8, z] for z in (-1.6, -1.6, -1.6)])))
db = _base_.db_sampler  # noqa: F821
db.update(data_root=root, info_path=root + 'kitti_dbinfos_train.pkl',
          sample_groups=dict(Car=5, Pedestrian=3, Cyclist=3))
train_pipeline = [
    dict(type='LoadPointsFromFile', coord_type='LIDAR', load_dim=4, use_dim=4),
    dict(type='LoadAnnotations3D', with_bbox_3d=True, with_label_3d=True),
    dict(type='ObjectSample', db_sampler=db, use_ground_plane=True),
    dict(type='ObjectNoise', num_try=10, translation_std=[.25, .25, .1], rot_range=[-.15, .15]),
    dict(type='RandomFlip3D', flip_ratio_bev_horizontal=0.5),
    dict(type='GlobalRotScaleTrans', rot_range=[-.3, .3], scale_ratio_range=[.95, 1.05]),
    dict(type='PointsRangeFilter', point_cloud_range=pcr),
    dict(type='ObjectRangeFilter', point_cloud_range=pcr),
    dict(type='PointShuffle'),
    dict(type='Pack3DDetInputs', keys=['points', 'gt_labels_3d', 'gt_bboxes_3d']),
]
train_dataloader = dict(
    batch_size=2, num_workers=2, persistent_workers=True,
    dataset=dict(_delete_=True, type='CBGSDataset', dataset={
        **_base_.train_dataloader.dataset.dataset,  # noqa: F821
        'data_root': root, 'pipeline': train_pipeline}))
val_cfg = val_dataloader = val_evaluator = None  # KittiMetric needs CUDA
test_cfg = test_dataloader = test_evaluator = None
train_cfg = dict(max_epochs=3)
auto_scale_lr = dict(base_batch_size=2)
param_scheduler = [
    dict(type=kind, T_max=end - begin, eta_min=eta, begin=begin, end=end,
         by_epoch=True, convert_to_iter_based=True)
    for kind, begin, end, eta in (
        ('CosineAnnealingLR', 0, 1, 1e-2), ('CosineAnnealingLR', 1, 3, 1e-7),
        ('CosineAnnealingMomentum', 0, 1, .85 / .95), ('CosineAnnealingMomentum', 1, 3, 1))]
default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=1))
randomness = dict(seed=0)
