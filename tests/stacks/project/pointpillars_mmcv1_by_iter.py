_base_ = './pointpillars_mmcv1.py'
runner = dict(_delete_=True, type='IterBasedRunner', max_iters=36)
checkpoint_config = dict(interval=12)
