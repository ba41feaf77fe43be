"""The path by which the rule check imports `is_stock`."""

from fastdrop.sequential import is_stock

__all__ = ["is_stock"]
