"""Installs forward hooks on modules, and removes most of them between recorded steps."""

import weakref
from contextlib import suppress
from itertools import takewhile
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchember.model.flatten import flatten_inputs, flatten_output
from torchember.record.hooks import compiled, hook_hiding
from torchember.record.hooks.call_monitor import CallObserver, observe_calls
from torchember.record.hooks.hook_hiding import HOOK_OPTION_TABLES, HOOK_TABLES
from torchember.record.state.events import Events
from torchember.record.state.forward_pass import ThreadPasses
from torchember.record.state.sampling import is_sparsely_used
from torchember.record.state.tracked import TrackedModule
from torchember.torch_private import skip_dynamo_frame
from torchember.torch_private.module_hooks import count_hooks

# A hook table, and this recorder's key and hook in it. Other hooks in the table may refer to the module.
type _HookEntry = tuple[weakref.ref[Any], int, Any]


class CallListener(compiled.CompiledCallListener, Protocol):
    """Receives the calls of hooked modules, eager and compiled."""

    def on_enter(
        self, target: TrackedModule, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None: ...

    def on_exit(self, target: TrackedModule, module: nn.Module, output: Any) -> None: ...


class ModuleHookPair:
    """The forward pre-hook and forward hook of one module.

    They are written directly into torch's hook tables, under a negative key. Enabling or disabling one is then a single
    dict operation. Separately compiled blocks can also share their code: `register_forward_hook` gives each hook a new
    key, which would make Dynamo recompile for each block.
    """

    def __init__(
        self,
        target: TrackedModule,
        module: nn.Module,
        listener: CallListener,
        events: Events,
        thread: ThreadPasses,
        token: torch.Tensor,
    ) -> None:
        self.target, self.listener, self._events, self._thread = target, listener, events, thread
        # Traced code reads only these four attributes, which never change.
        self._signature, self._is_observed_when_compiled = target.signature, target.is_observed_when_compiled
        self._token, self._hook_id = token, compiled.register_hook_pair(self)
        self._key = min([0, *module._forward_pre_hooks_with_kwargs]) - 1
        # For each table, the keys that came before the hook when it was last in the table.
        self._preceding_keys = [set(getattr(module, table_name)) for table_name in HOOK_TABLES]
        for table_name in HOOK_OPTION_TABLES:
            getattr(module, table_name)[self._key] = True
        hook_hiding.hide_hooks(module, is_fusable=target.is_fusable)

    @skip_dynamo_frame
    def on_enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        if kwargs is None:
            return  # a copy of this hook on another module; see `remove_copied_hooks`
        if (
            not is_dynamo_compiling()
            and (forward_pass := self._thread.planned_pass) is not None
            and len(args) == 1
            and not kwargs
            and self._events.try_record_planned(forward_pass, self.target, "input", module, args[0])
        ):
            return
        if not torch.compiler.is_compiling():
            self.listener.on_enter(self.target, module, args, kwargs)
        elif compiled.should_insert_operator(self._hook_id) and self._is_observed_when_compiled:
            inputs = flatten_inputs(self._signature, args, kwargs)
            compiled.insert_operator(self._token, self._hook_id, inputs, is_entry=True)

    @skip_dynamo_frame
    def on_exit(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if (
            not is_dynamo_compiling()
            and (forward_pass := self._thread.planned_pass) is not None
            and module is self.target.ref()
            and self._events.try_record_planned(forward_pass, self.target, "output", module, output)
        ):
            return
        if not torch.compiler.is_compiling():
            if module is self.target.ref() or "_is_replica" in module.__dict__:  # `DataParallel` makes replicas
                self.listener.on_exit(self.target, module, output)
        elif compiled.should_insert_operator(self._hook_id) and self._is_observed_when_compiled:
            compiled.insert_operator(self._token, self._hook_id, flatten_output(output), is_entry=False)

    def set_enabled(self, has_enter_hook: bool, has_exit_hook: bool) -> None:
        module = self.target.ref()
        if module is None:
            return
        key, enter_table, exit_table = self._key, module._forward_pre_hooks, module._forward_hooks
        if has_enter_hook != (key in enter_table):
            self._toggle_hook(enter_table, self.on_enter, 0)
        if has_exit_hook != (key in exit_table):
            self._toggle_hook(exit_table, self.on_exit, 1)

    def get_exit_entry(self) -> _HookEntry | None:
        module = self.target.ref()
        return None if module is None else (weakref.ref(module._forward_hooks), self._key, self.on_exit)

    def _toggle_hook(self, table: Any, hook: Any, table_index: int) -> None:
        """Remove `hook`, or insert it at its previous position, since other hooks may change the tensors it sees."""
        if self._key in table:
            if count_hooks(table) > 1:
                self._preceding_keys[table_index] = set(takewhile(self._key.__ne__, table))
            del table[self._key]
            return
        table[self._key] = hook
        if count_hooks(table) > 1:
            preceding_keys = self._preceding_keys[table_index]
            following_keys = takewhile(lambda key: key not in preceding_keys, list(table)[-2::-1])
            for key in reversed(list(following_keys)):
                table.move_to_end(key)

    def remove_hooks(self) -> None:
        module = self.target.ref()
        if module is None:
            return
        for table_name in (*HOOK_TABLES, *HOOK_OPTION_TABLES):
            getattr(module, table_name).pop(self._key, None)
        if min(module._forward_pre_hooks_with_kwargs, default=0) >= 0:  # no other recorder has hooks on this module
            hook_hiding.stop_hiding_hooks(module)


class ModuleHooks:
    """The forward hooks of one recorder.

    Between recorded steps, entry points keep both hooks, blocks keep the exit hook, and other modules have none.
    """

    def __init__(self, listener: CallListener, events: Events, thread: ThreadPasses) -> None:
        self._listener, self._events, self._thread = listener, events, thread
        self._token = compiled.create_ordering_token()
        self._pairs: dict[TrackedModule, ModuleHookPair] = {}
        self._are_all_enabled = True
        self._is_frozen = False
        self._graphing_observer: CallObserver | None = None
        self._block_entries: list[_HookEntry] = []  # the exit hooks that `suspend_block_hooks` removes
        self.are_block_hooks_suspended = False

    def sync_hooks(self, targets: list[TrackedModule]) -> None:
        """Hook those of `targets` that are selected or are entry points, and remove all other hooks."""
        hooked = dict.fromkeys(
            target
            for target in targets
            if (target.is_selected or target.is_entry_point) and not target.unhookable_reason
        )
        for target in [target for target in self._pairs if target not in hooked]:
            self._pairs.pop(target).remove_hooks()
        for target in hooked:
            if target not in self._pairs and (module := target.ref()) is not None:
                self._pairs[target] = ModuleHookPair(
                    target, module, self._listener, self._events, self._thread, self._token
                )
        self.update_hook_tables()
        self._sync_graphing_observer()

    def set_hooks_enabled(self, enable_all: bool, called_count: int) -> None:
        """Enable all hooks, or only those that are needed between recorded steps.

        Once Dynamo has traced any recorder's hook, they are no longer disabled: compiled code guards on the hook tables
        and would recompile at each change. They also stay enabled if the `called_count` modules of the last recorded
        batch are a small part of the model.
        """
        enable_all = enable_all or compiled.was_traced() or is_sparsely_used(called_count, len(self._pairs))
        if enable_all != self._are_all_enabled and not self._is_frozen:
            self._are_all_enabled = enable_all
            self.update_hook_tables()

    def freeze(self) -> None:
        """Keep the hooks as they are now, which is how Dynamo has traced them."""
        self._is_frozen = True

    def update_hook_tables(self) -> None:
        self._block_entries, self.are_block_hooks_suspended = [], False
        for target, pair in self._pairs.items():
            has_both_hooks = self._are_all_enabled or target.is_entry_point
            pair.set_enabled(has_both_hooks, has_both_hooks or target.is_block)
            if target.is_block and not has_both_hooks and (entry := pair.get_exit_entry()):
                self._block_entries.append(entry)

    def suspend_block_hooks(self) -> None:
        """Remove the hooks of blocks for one call of the model. Outside it, they detect direct calls of a block.

        A table with other hooks is not changed: the order must be kept, and torch takes its slow path anyway.
        """
        self.are_block_hooks_suspended = True
        for table_ref, key, _ in self._block_entries:
            if (table := table_ref()) is not None and count_hooks(table) == 1:
                table.pop(key, None)

    def resume_block_hooks(self) -> None:
        self.are_block_hooks_suspended = False
        for table_ref, key, hook in self._block_entries:
            if (table := table_ref()) is not None:
                table[key] = hook

    def _sync_graphing_observer(self) -> None:
        """Disable the hooks while `make_graphed_callables` runs, because it raises for a module that has any."""
        if self._graphing_observer and not self._pairs:
            self._graphing_observer.remove()
            self._graphing_observer = None
        elif self._pairs and not self._graphing_observer:
            with suppress(RuntimeError):  # no tool id is free, which the session's other observers report
                self._graphing_observer = observe_calls(
                    torch.cuda.make_graphed_callables,
                    on_start=lambda _: self._disable_hooks(),
                    on_return=lambda *_: self.update_hook_tables(),
                    on_unwind=lambda *_: self.update_hook_tables(),
                )

    def _disable_hooks(self) -> None:
        self._block_entries = []
        for pair in list(self._pairs.values()):
            pair.set_enabled(False, False)


def remove_copied_hooks(roots: list[nn.Module]) -> None:
    """Remove the copies of recorder hooks that quantization and fusion register on replacement modules."""
    for module in (module for root in roots for module in nn.Module.modules(root)):
        for table in (getattr(module, table_name) for table_name in HOOK_TABLES):
            for key, hook in list(table.items()):
                if key >= 0 and isinstance(getattr(hook, "__self__", None), ModuleHookPair):
                    del table[key]
