"""The kinds of value that a model might pass in place of a plain one."""

import collections
import decimal
import enum
import types

import numpy as np

TEXTS = {
    "str": str,
    "bytes": str.encode,
    "bytearray": lambda text: bytearray(text.encode()),
    "memoryview": lambda text: memoryview(text.encode()),
    "np.str_": np.str_,
    "np.bytes_": lambda text: np.bytes_(text.encode()),
    "str enum": lambda text: enum.Enum("Names", {"ONE": text}, type=str).ONE,
    "0-d text": np.array,
}
NUMBERS = {
    "int": int,
    "bool": bool,
    "float": float,
    "int enum": lambda number: enum.IntEnum("Numbers", {"ONE": number}).ONE,
    "Decimal": decimal.Decimal,
    "np.bool_": np.bool_,
    "np.int8": np.int8,
    "np.uint64": np.uint64,
    "np.float32": np.float32,
    "np.float64": np.float64,
    "fraction": lambda number: np.float32(number + 0.5),
    "0-d int": np.array,
    "0-d float": lambda number: np.array(number, float),
    "[int]": lambda number: np.array([number]),
    "[[float]]": lambda number: np.array([[number]], np.float32),
    "[int, int]": lambda number: np.array([number, number]),
    "negative": lambda number: -2 * number,
    "huge": lambda number: number << 40,
}
LISTS = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "deque": collections.deque,
    "iterator": iter,
    "keys": lambda items: dict.fromkeys(items).keys(),
    "array": np.array,
    "object array": lambda items: np.array(items, object),
}
DICTS = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "proxy": types.MappingProxyType,
    "pairs": lambda entries: list(entries.items()),
}
ARRAYS = {
    "array": np.array,
    "list": np.ndarray.tolist,
    "scalar": lambda array: array.flat[0],
    "0-d": lambda array: array[0, 0, ...],
    "empty": lambda array: array[:0],
    "transposed": np.transpose,
    "strided": lambda array: array[:, ::-1],
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "masked": np.ma.array,
    "bools": lambda array: array.astype(bool),
    "long long": lambda array: array.astype(np.longlong),
    "fixed bytes": lambda array: array.astype("S"),
    "fixed text": lambda array: array.astype("U"),
    "objects": lambda array: array.astype(object),
}


def variants(plain):
    """By name: `plain` as each kind of value, None, and a text for a number and the reverse."""
    if type(plain) is str:
        others = _each(TEXTS, plain) | {"int": 1}
    elif type(plain) is bytes:
        others = _each(TEXTS, plain.decode())
    elif type(plain) is int:
        others = _each(NUMBERS, plain) | _each(TEXTS, str(plain))
    elif type(plain) is list:
        others = _each(LISTS, plain) | {"one alone": plain[0]}
        others |= {f"of {kind}": [item] for kind, item in variants(plain[0]).items()}
    elif type(plain) is dict:
        ((key, value),) = plain.items()
        others = _each(DICTS, plain)
        keys = variants(key).items()
        others |= {f"key {kind}": {k: value} for kind, k in keys if type(k).__hash__}
        others |= {f"value {kind}": {key: item} for kind, item in variants(value).items()}
    elif type(plain) is np.ndarray:
        others = _each(ARRAYS, plain)
    else:
        others = {"itself": plain, "int": 1}
    return others | {"None": None}


def _each(kinds, plain):
    return {kind: convert(plain) for kind, convert in kinds.items()}
