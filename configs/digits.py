# A small CNN on the 1,797 handwritten digits that ship with scikit-learn (the UCI "Optical
# Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak). It needs no download.
_base_ = ['./_base_/trainhooks.py']
custom_imports = dict(imports=['mm_trainhooks.stacks.engine.digits'])

model = dict(type='DigitsNet', width=16)

train_pipeline = [
    dict(type='RandomChoiceResize', scales=[(14, 14), (15, 15), (16, 16)]),
    dict(type='RandomApply', prob=0.5, transforms=dict(type='CenterCrop', crop_size=14)),
    dict(type='Pad', size=(16, 16)),
    dict(type='PackDigit'),
]
val_pipeline = [dict(type='Resize', scale=(16, 16)), dict(type='PackDigit')]

train_dataloader = dict(
    dataset=dict(type='Digits', held_out=False, pipeline=train_pipeline),
    sampler=dict(type='DefaultSampler', shuffle=True),
    collate_fn=dict(type='default_collate'),
    batch_size=32,
    num_workers=1,
    persistent_workers=True,
)
val_dataloader = dict(
    dataset=dict(type='Digits', held_out=True, pipeline=val_pipeline),
    sampler=dict(type='DefaultSampler', shuffle=False),
    collate_fn=dict(type='default_collate'),
    batch_size=128,
)
val_evaluator = dict(type='DigitsAccuracy')

train_cfg = dict(by_epoch=True, max_epochs=8, val_interval=2)
val_cfg = dict()
optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='AdamW', lr=0.005))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=4))
randomness = dict(seed=0)
