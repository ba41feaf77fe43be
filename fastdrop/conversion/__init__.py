"""Changes an existing model in place, so that its dropouts run in fastdrop's kernels."""

from fastdrop.conversion._attention import attend
from fastdrop.conversion._convert import convert, revert
from fastdrop.conversion._explain import explain
from fastdrop.conversion._report import Explanation, Site
from fastdrop.conversion._table import add_rule
from fastdrop.sequential import FunctionalDropout, chain

__all__ = ["Explanation", "FunctionalDropout", "Site", "add_rule", "attend", "chain", "convert", "explain", "revert"]
