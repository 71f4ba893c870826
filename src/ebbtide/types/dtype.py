"""The 16-bit type of a model's weights, where they are not integers.

Settings name it, so it is apart from the arrays: a wrong flag is answered before NumPy is imported.
"""

from typing import Literal, TypeAlias

Dtype: TypeAlias = Literal["bfloat16", "float16"]
