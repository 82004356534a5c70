"""The tables in which torch stores forward hooks."""

from torch.nn.modules import module

GLOBAL_FORWARD_HOOK_TABLES = (module._global_forward_pre_hooks, module._global_forward_hooks)
HOOK_TABLE_NAMES = {"input": "_forward_pre_hooks", "output": "_forward_hooks"}  # by the ttype that the hooks receive

count_hooks = dict.__len__  # a hook table's own `len` may be overridden to exclude the recorder's hook
