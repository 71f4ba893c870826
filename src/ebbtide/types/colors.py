"""Colours, apart from the images' types, so that reading the settings imports no NumPy."""

from typing import TypeAlias

Color: TypeAlias = tuple[int, int, int]

WHITE: Color = (255, 255, 255)
