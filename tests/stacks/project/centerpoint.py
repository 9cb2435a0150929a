# mmdet3d's CenterPoint with pillars, shrunk for a CPU, on the data of pointpillars.py.
_base_ = 'pointpillars.py'
custom_imports = dict(imports=['shims', 'velocity'])
pcr = [0, -12.8, -3, 25.6, 12.8, 1]
vs = [0.4, 0.4, 4]
model = dict(
    _delete_=True, type='CenterPoint',
    data_preprocessor=_base_.model.data_preprocessor,  # noqa: F821
    pts_voxel_encoder=_base_.model.voxel_encoder,  # noqa: F821
    pts_middle_encoder=_base_.model.middle_encoder,  # noqa: F821
    pts_backbone=_base_.model.backbone,  # noqa: F821
    pts_neck=_base_.model.neck,  # noqa: F821
    pts_bbox_head=dict(
        type='CenterHead', in_channels=24, share_conv_channel=8,
        tasks=[dict(num_class=2, class_names=['Pedestrian', 'Cyclist']),
               dict(num_class=1, class_names=['Car'])],
        common_heads=dict(reg=(2, 2), height=(1, 2), dim=(3, 2), rot=(2, 2), vel=(2, 2)),
        bbox_coder=dict(type='CenterPointBBoxCoder', pc_range=pcr[:2], out_size_factor=2,
                        voxel_size=vs[:2]),
        separate_head=dict(type='SeparateHead', init_bias=-2.19, final_kernel=3, head_conv=8),
        loss_bbox=dict(type='mmdet.L1Loss', reduction='mean', loss_weight=0.25)),
    train_cfg=dict(pts=dict(
        grid_size=[64, 64, 1], voxel_size=vs, point_cloud_range=pcr, out_size_factor=2, dense_reg=1,
        gaussian_overlap=0.1, max_objs=50, min_radius=2, code_weights=[1.0] * 10)))
train_pipeline = _base_.train_pipeline  # noqa: F821
train_pipeline.insert(-1, dict(type='StandStill'))
train_dataloader = dict(dataset=dict(dataset=dict(pipeline=train_pipeline)))
