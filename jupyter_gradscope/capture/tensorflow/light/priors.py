"""What variables held before a function wrote to them, saved by the function itself.

Reading them from Python before every step would cost a small model a sixth of its time. So the
function's copy puts them into one variable of ours before its first write, and they are fetched
from there only for a stop or a second run. Unlike results, they outlast an error in the function.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .. import internals
from ..graph.plan import Plan, Route
from ..graph.rewriting import Copy, Rewriter
from ..hooks import muted
from ..internals import Tensor
from ..record.variables import Store, read_contents

#: The numbers of calls come round again, because making a tensor takes time.
_SERIALS = 61


class SavedPriors(Mapping[Store, Tensor]):
    """Of one call. They may be asked for once it has ended."""

    def __init__(self, stores: Collection[Store], handle: Tensor, serial: Tensor) -> None:
        self._stores = stores
        self._contents: dict[Store, Tensor] | None = None
        #: The copy's last arguments. It saves the number too, since the variable is used again.
        self.arguments = handle, serial

    def __getitem__(self, store: Store) -> Tensor:
        return self.fetch()[store]

    def __contains__(self, store: object) -> bool:
        return store in self._stores

    def __iter__(self) -> Iterator[Store]:
        return iter(self._stores)

    def __len__(self) -> int:
        return len(self._stores)

    def fetch(self) -> dict[Store, Tensor]:
        """Call it at once after an error: if that came before the saving, nothing was written."""
        if self._contents is None:
            with muted, internals.detached_eager_mode(), internals.not_taping():
                with tf.device(self.arguments[0].device):
                    self._contents = self._saved() or read_contents(self._stores)
        return self._contents

    def _saved(self) -> dict[Store, Tensor] | None:
        ops, (handle, own) = tf.raw_ops, self.arguments
        if not ops.VarIsInitializedOp(resource=handle).numpy():
            return None
        serial, *saved = ops.OptionalGetValue(
            optional=ops.ReadVariableOp(resource=handle, dtype=tf.variant),
            output_types=[tf.int32, *(store.dtype for store in self._stores)],
            output_shapes=[tf.TensorShape(None)] * (1 + len(self._stores)),
        )
        is_own = serial.numpy() == own.numpy()
        return dict(zip(self._stores, saved, strict=True)) if is_own else None


class _Saving(NamedTuple):
    """For the calls of one function with these variables among its arguments."""

    variables: list[Store | None]
    #: In order.
    written: dict[Store, None]
    device: str
    copy: Copy
    #: Our variables, each with the call that has used it last.
    users: list[tuple[Tensor, weakref.ref[SavedPriors]]]
    serials: Iterator[Tensor]


class Priors:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._plans: list[weakref.ref[Plan]] = []

    def before_call(
        self, plan: Plan, arguments: Sequence[Any], changing: set[Store]
    ) -> tuple[Mapping[Store, Tensor], Copy | None]:
        """With the copy that saves them, unless they have been read here."""
        # Its tensors must all leave at the end, or the priors could be asked for while it runs.
        if not (plan.differentiates and plan.route is Route.SINKS and len(plan.chunks) == 1):
            return read_contents(changing), None
        variables = [each if type(each) is Store else None for each in arguments]
        if plan.saving is None or plan.saving.variables != variables:
            contents = read_contents(changing)  # which leaves out those without a value
            written = {n: store for n, store in enumerate(variables) if store and store in changing}
            if len(written) != len(contents) or not (device := _host_of(contents)):
                return contents, None
            if plan.saving is None:
                self._plans = [*(each for each in self._plans if each()), weakref.ref(plan)]
            copy = self._rewriter.saving_copy_of(plan, written)
            serials = itertools.cycle(internals.EagerTensor(n, device) for n in range(_SERIALS))
            plan.saving = _Saving(
                variables, dict.fromkeys(written.values()), device, copy, [], serials
            )
        return self._next(plan.saving), plan.saving.copy

    def close(self) -> None:
        for reference in self._plans:
            if plan := reference():
                plan.saving = None

    def _next(self, saving: _Saving) -> SavedPriors:
        handle, users = None, []
        for each in saving.users:
            if each[1]() is None:
                handle = each[0]
            else:
                users.append(each)
        if handle is None:
            handle = internals.empty_handle(saving.device)
        priors = SavedPriors(saving.written, handle, next(saving.serials))
        saving.users[:] = *users, (handle, weakref.ref(priors))
        return priors


def _host_of(stores: Collection[Store]) -> str | None:
    """Their device, if that is one CPU. An accelerator lacks the kernels for some dtypes."""
    match list({store.device for store in stores}):
        case [device] if tf.DeviceSpec.from_string(device).device_type == "CPU":
            return device
    return None
