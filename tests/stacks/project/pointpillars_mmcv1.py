# configs/pointpillars_kitti_mmcv1.py, shrunk for a CPU: 3 epochs of 12 iterations.
_base_ = '../../../configs/pointpillars_kitti_mmcv1.py'
custom_imports = dict(imports=['mm_trainhooks', 'shims'])
custom_hooks = [dict(type='AutoResumeHook'), dict(type='SignalOnCue')]
root = 'data/legacy/'
names = ['Pedestrian', 'Cyclist', 'Car']
pcr = [0, -12.8, -3, 25.6, 12.8, 1]
vs = [0.4, 0.4, 4]
model = dict(
    voxel_layer=dict(max_num_points=8, point_cloud_range=pcr, voxel_size=vs),
    voxel_encoder=dict(feat_channels=[8], point_cloud_range=pcr, voxel_size=vs),
    middle_encoder=dict(in_channels=8, output_shape=[64, 64]),
    backbone=dict(in_channels=8, layer_nums=[1, 1, 1], out_channels=[8, 8, 8]),
    neck=dict(in_channels=[8, 8, 8], out_channels=[8, 8, 8]),
    bbox_head=dict(in_channels=24, feat_channels=24, anchor_generator=dict(
        ranges=[[0, -12.8, -1.6, 25.6, 12.8, -1.6]] * 3)))
load = dict(type='LoadPointsFromFile', coord_type='LIDAR', load_dim=4, use_dim=4)
db = dict(data_root=root, info_path=root + 'kitti_dbinfos_train.pkl', rate=1.0, classes=names,
          prepare=dict(filter_by_difficulty=[-1]), points_loader=load,
          sample_groups=dict(Car=5, Pedestrian=3, Cyclist=3))
train_pipeline = [
    load,
    dict(type='LoadAnnotations3D', with_bbox_3d=True, with_label_3d=True),
    dict(type='ObjectSample', db_sampler=db, use_ground_plane=True),
    dict(type='ObjectNoise', num_try=10, translation_std=[.25, .25, .1], rot_range=[-.15, .15]),
    dict(type='RandomFlip3D', flip_ratio_bev_horizontal=0.5),
    dict(type='GlobalRotScaleTrans', rot_range=[-.3, .3], scale_ratio_range=[.95, 1.05]),
    dict(type='PointsRangeFilter', point_cloud_range=pcr),
    dict(type='ObjectRangeFilter', point_cloud_range=pcr),
    dict(type='PointShuffle'),
    dict(type='DefaultFormatBundle3D', class_names=names),
    dict(type='Collect3D', keys=['points', 'gt_bboxes_3d', 'gt_labels_3d']),
]
data = dict(
    samples_per_gpu=2, workers_per_gpu=2, persistent_workers=True,
    train=dict(times=1, dataset=dict(
        data_root=root, ann_file=root + 'kitti_infos_train.pkl', pipeline=train_pipeline)),
    val=dict(data_root=root, ann_file=root + 'kitti_infos_val.pkl'))
runner = dict(type='EpochBasedRunner', max_epochs=3)
checkpoint_config = dict(interval=1)
log_config = dict(interval=1, hooks=[dict(type='TextLoggerHook')])
