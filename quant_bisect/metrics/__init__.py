"""Pure array maths: how alike two tensors are, and one number for a model's outputs."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
