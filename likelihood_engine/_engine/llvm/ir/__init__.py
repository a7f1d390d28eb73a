"""Typed values, and the vectors and arrays that are made of them."""

from .values import (
    ADDRESS,
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Builder,
    Pointer,
    Type,
    Unsupported,
    Value,
    alike,
    intrinsic,
    maximum,
    minimum,
    seldom,
    select,
    vector,
)
