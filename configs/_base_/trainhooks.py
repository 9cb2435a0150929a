# Add this file to a config's `_base_`. Lists don't merge: a config that has `custom_hooks` of its
# own replaces this one, and should add the entry there instead.
custom_hooks = [dict(type='mm_trainhooks.AutoResumeHook', save_every='15m', keep=2)]
