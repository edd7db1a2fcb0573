"""torch's dispatcher does not look into the list of `scatter`, `gather`, `all_gather` or `reduce_scatter`.

So the back end would take the address of a `StoredTensor`, which has none. Each of them checks its list first.
"""

from __future__ import annotations

from typing import Any

from compat_patches.editor import Function
from compat_patches.layers.stored_tensor import StoredTensor


def lending_memory(original: Function) -> Function:
    def check_tensor_list(param: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(param, list) and StoredTensor in map(type, param):
            param[:] = [each.lend() if isinstance(each, StoredTensor) else each for each in param]
        return original(param, *args, **kwargs)

    return check_tensor_list
