"""Kernel parameters by name: what the packer refuses, and what the compiler confirms."""

import ctypes

import pytest

from cupymla.cuda import blocks
from cupymla.cuda.jit import compiler, structs
from cupymla.cuda.jit.structs import struct_named


def test_a_layout_is_that_of_c():
    class Tensor(ctypes.Structure):
        _fields_ = ("data", ctypes.c_void_p), ("outer_stride", ctypes.c_int64), ("inner_stride", ctypes.c_int64)

    class Pool(ctypes.Structure):
        _fields_ = (
            *((name, Tensor) for name in ("latent", "rope", "scales")),
            *(("pages", ctypes.c_int), ("page_size", ctypes.c_int), ("scale", ctypes.c_float)),
        )

    ours = struct_named("Pool")
    assert [(each.name, each.offset) for each in ours.members] == [
        (name, getattr(Pool, name).offset) for name, _ in Pool._fields_
    ]
    assert ours.size == ctypes.sizeof(Pool) == 88


def test_every_member_must_be_given_by_its_name():
    matrix, quantised = struct_named("Matrix"), struct_named("QuantisedRows")
    tensor = struct_named("Tensor")(data=None, outer_stride=1, inner_stride=2)
    assert quantised(scales=None, rows=matrix(stride=3, data=None)).items == [None, 3, None]
    for call, message in [
        (lambda: matrix(data=None), r"Matrix: members \['stride'\] are missing"),
        (lambda: matrix(data=None, stride=1, pitch=2), r"\['pitch'\] are not declared"),
        (lambda: quantised(rows=tensor, scales=None), "QuantisedRows.rows: expected a Matrix"),
        (lambda: struct_named("Strided")(data=None, strides=(1, 2)), "Strided.strides: expected 3 elements, got 2"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("int *table, *packed;", "int *packed, *table;"),
        ("int to_table;", "i64 to_table;"),
        ("int to_table;", "int to_table;\n  DEVICE void method() {}\n  i64 after_a_method;"),
    ],
)
def test_the_compiler_refuses_a_layout_that_is_not_the_packers(nvrtc, old, new):
    module = blocks.DEFAULT
    assert module.source.endswith(structs.assertions(compiler.SOURCES, module.file)) and old in module.source
    with pytest.raises(RuntimeError, match=r"(?s)layouts of the kernel parameters.*static assertion failed"):
        compiler.compile_source(module.source.replace(old, new), module.file, "sm_80")
