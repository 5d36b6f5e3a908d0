"""What variables held before a function wrote to them, saved by the function itself.

Reading them from Python before every step would cost a small model a sixth of its time. So the
function's copy puts them into one variable of ours before its first write, and they are fetched
from there only for a stop or a second run. Unlike results, they outlast an error in the function.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .. import internals
from ..graph.plan import Plan, Route
from ..graph.rewriting import Copy, Rewriter
from ..hooks import muted
from ..internals import Tensor
from ..record.variables import Store, read_contents


class SavedPriors(Mapping[Store, Tensor]):
    """Of one call. They may be asked for once it has ended."""

    def __init__(self, stores: Collection[Store], handle: Tensor, stamp: Tensor) -> None:
        self._stores = stores
        self._contents: dict[Store, Tensor] | None = None
        #: The copy's last arguments. It saves the stamp too, which the call before did not have.
        self.arguments = handle, stamp

    def __getitem__(self, store: Store) -> Tensor:
        return self.fetch()[store]

    def __contains__(self, store: object) -> bool:
        return store in self._stores

    def __iter__(self) -> Iterator[Store]:
        return iter(self._stores)

    def __len__(self) -> int:
        return len(self._stores)

    def fetch(self) -> dict[Store, Tensor]:
        """If the call has failed before it saved them, it has written nothing."""
        if self._contents is None:
            device = self.arguments[0].device
            with muted, internals.detached_eager_mode(), internals.not_taping(), tf.device(device):
                self._contents = self._saved() or read_contents(self._stores)
        return self._contents

    def _saved(self) -> dict[Store, Tensor] | None:
        ops, (handle, own) = tf.raw_ops, self.arguments
        if not ops.VarIsInitializedOp(resource=handle).numpy():
            return None
        try:
            stamp, *saved = ops.OptionalGetValue(
                optional=ops.ReadVariableOp(resource=handle, dtype=tf.variant),
                output_types=[own.dtype, *(store.dtype for store in self._stores)],
                output_shapes=[tf.TensorShape(None)] * (1 + len(self._stores)),
            )
        except tf.errors.InvalidArgumentError:  # they are another function's
            return None
        return dict(zip(self._stores, saved, strict=True)) if stamp.numpy() == own.numpy() else None


class _Vault:
    """A variable of ours. It is used again and again, because making one is slow."""

    def __init__(self, device: str) -> None:
        self.device, self._handle = device, internals.empty_handle(tf.variant, (), device)
        self._stamps = itertools.cycle([internals.EagerTensor(bit, device) for bit in (0, 1)])
        self.user: Callable[[], SavedPriors | None] = lambda: None

    def lend(self, stores: Collection[Store]) -> SavedPriors:
        priors = SavedPriors(stores, self._handle, next(self._stamps))
        self.user = weakref.ref(priors)
        return priors


class _Saving(NamedTuple):
    """For the calls of one function that have these variables among their arguments."""

    variables: list[Store | None]
    #: In order.
    written: dict[Store, None]
    device: str
    copy: Copy


class Priors:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        #: Shared by all functions, because one that is not in use still holds a model's numbers.
        self._vaults: list[_Vault] = []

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
            copy = self._rewriter.saving_copy_of(plan, written)
            plan.saving = _Saving(variables, dict.fromkeys(written.values()), device, copy)
        return self._lend(plan.saving), plan.saving.copy

    def after_error(self, priors: Mapping[Store, Tensor] | None) -> None:
        """The variables may be all there is to go by, and the vault's stamps may be out of step."""
        if isinstance(priors, SavedPriors):
            self.close()
            priors.fetch()

    def close(self) -> None:
        self._vaults = []

    def _lend(self, saving: _Saving) -> SavedPriors:
        taken = [vault for vault in self._vaults if vault.user() is not None]
        free = (v for v in self._vaults if v.device == saving.device and v not in taken)
        self._vaults = [*taken, next(free, None) or _Vault(saving.device)]
        return self._vaults[-1].lend(saving.written)


def _host_of(stores: Collection[Store]) -> str | None:
    """Their device, if that is one CPU. An accelerator lacks the kernels for some dtypes."""
    match list({store.device for store in stores}):
        case [device] if tf.DeviceSpec.from_string(device).device_type == "CPU":
            return device
    return None
