"""Writes LLVM IR with Python's operators: 64-bit integers, float32, vectors of either, pointers and loops.

A kernel is an ordinary function that runs once, at compile time. Python's `range` and `if` unroll and specialise;
`loop` and `when` emit run-time control flow.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from llvmlite import ir

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, PTR, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
BUILDER = ContextVar[Any]("builder")

_ELEMENTS = {
    torch.float32: F32,
    torch.bfloat16: I16,
    torch.int64: I64,
    torch.int32: I32,
    torch.int16: I16,
    torch.int8: I8,
}

type Operand = Value | int | float


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()


def vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def _binary(integer: str, real: str = "", *, swap: bool = False) -> Any:
    def method(self: "Value", other: Operand) -> "Value":
        left, right = self.pair(other)[:: -1 if swap else 1]
        if self.is_real:
            return Value(getattr(BUILDER.get(), real)(left, right, flags=("contract",)))
        return Value(getattr(BUILDER.get(), integer)(left, right))

    return method


def _comparison(sign: str) -> Any:
    def method(self: "Value", other: Operand) -> "Value":
        builder = BUILDER.get()
        return Value((builder.fcmp_ordered if self.is_real else builder.icmp_signed)(sign, *self.pair(other)))

    return method


class Value:
    """A scalar beside a vector is broadcast. `//` and `%` are for values that are not negative."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_real = self.element == F32

    def pair(self, other: Operand) -> tuple[Any, Any]:
        other = other if isinstance(other, Value) else constant(other, self.element)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes).raw, other.broadcast(lanes).raw

    def broadcast(self, lanes: int = LANES) -> "Value":
        if self.lanes == lanes:
            return self
        single = BUILDER.get().insert_element(vector(self.element, 1)(ir.Undefined), self.raw, I32(0))
        return Value(single).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], second: "Value | None" = None) -> "Value":
        return Value(BUILDER.get().shuffle_vector(self.raw, (second or self).raw, vector(I32, len(order))(list(order))))

    def convert(self, how: str, element: Any) -> "Value":
        """`how` is one of LLVM's casts, such as `sext`, `sitofp` or `bitcast`."""
        return Value(getattr(BUILDER.get(), how)(self.raw, vector(element, self.lanes) if self.lanes else element))

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __and__, __or__ = _binary("and_"), _binary("or_")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))


def constant(number: float, element: Any = None) -> Value:
    return Value((element or (F32 if isinstance(number, float) else I64))(number))


def lane_numbers(numbers: Sequence[int] = range(LANES)) -> Value:
    return Value(vector(I64, len(numbers))(list(numbers)))


def call(name: str, result: Any, *arguments: Any) -> Value:
    """Calls an LLVM intrinsic."""
    builder, raws = BUILDER.get(), [getattr(argument, "raw", argument) for argument in arguments]
    if name not in builder.module.globals:
        ir.Function(builder.module, ir.FunctionType(result, [raw.type for raw in raws]), name)
    return Value(builder.call(builder.module.globals[name], raws))


def where(condition: Value, yes: Value, no: Operand) -> Value:
    return Value(BUILDER.get().select(condition.raw, *yes.broadcast(max(yes.lanes, condition.lanes)).pair(no)))


def look_up(table: Sequence[int], index: Value, isa: str) -> Value:
    """For each int32 lane of `index`, the one of 16 entries that its low four bits name."""
    if isa != "avx2":
        return call("llvm.x86.avx512.permvar.si.512", vector(I32), vector(I32)(list(table)), index)

    def among_eight(entries: Sequence[int]) -> Value:
        lanes = (index.shuffle(range(at, at + 8)) for at in (0, 8))
        low, high = (call("llvm.x86.avx2.permd", vector(I32, 8), vector(I32, 8)(list(entries)), x) for x in lanes)
        return low.shuffle(range(LANES), high)

    return where((index & 8) > 0, among_eight(table[8:]), among_eight(table[:8]))


def minimum(a: Value, b: Operand) -> Value:
    return where(a < b, a, b)


def maximum(a: Value, b: Operand) -> Value:
    return where(a > b, a, b)


def across(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """A vector's lanes combined, in every lane."""
    for step in (8, 4, 2, 1):
        x = combine(x, x.shuffle([lane ^ step for lane in range(LANES)]))
    return x


def total(x: Value) -> Value:
    return across(x, operator.add)


def any_lane(condition: Value) -> Value:
    return call("llvm.vector.reduce.or.v16i1", ir.IntType(1), condition)


def log(x: Value) -> Value:
    """Of a scalar."""
    return call("llvm.log.f32", F32, x)


def lane(x: Value, index: int) -> Value:
    return Value(BUILDER.get().extract_element(x.raw, I32(index)))


def rsqrt(x: Value) -> Value:
    return 1.0 / call("llvm.sqrt.v16f32", x.raw.type, x)


def exp(x: Value) -> Value:
    """e to the x within two units of the last place; zero below -87, and finite above 88."""
    safe = where(x > 88.0, constant(88.0), x)
    power = call("llvm.rint.v16f32", x.raw.type, maximum(safe, -87.0) * 1.4426950408889634)
    # ln 2 in two parts, so that the first product is exact.
    rest = safe - power * 0.693359375 + power * 2.12194440e-4
    series = rest * (1 / 5040) + 1 / 720
    for term in (1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0):
        series = series * rest + term
    scale = ((power.convert("fptosi", I32) + 127) << 23).convert("bitcast", F32)
    return where(x < -87.0, constant(0.0), series * scale)


def bfloat_bits(x: Value) -> Value:
    """Rounds to the nearest bfloat16, ties to even. It lies in the high half of each int32 lane."""
    bits = x.convert("bitcast", I32)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000


class Pointer:
    """Counts in elements. bfloat16 loads as float32 and is rounded when stored."""

    def __init__(self, raw: Any, dtype: torch.dtype) -> None:
        self.raw, self.dtype, self._element = raw, dtype, _ELEMENTS[dtype]

    @classmethod
    def at(cls, address: Value, dtype: torch.dtype) -> "Pointer":
        return cls(BUILDER.get().inttoptr(address.raw, PTR), dtype)

    def __add__(self, offset: Value | int) -> "Pointer":
        index = offset.raw if isinstance(offset, Value) else I64(offset)
        return Pointer(BUILDER.get().gep(self.raw, [index], source_etype=self._element), self.dtype)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.raw, dtype)

    def load(self, lanes: int = LANES) -> Value:
        """A vector, or with no lanes a scalar."""
        value = Value(
            BUILDER.get().load(self.raw, typ=vector(self._element, lanes) if lanes else self._element, align=1)
        )
        return (value.convert("zext", I32) << 16).convert("bitcast", F32) if self.dtype == torch.bfloat16 else value

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load(0)

    def store(self, value: Value) -> None:
        if self.dtype == torch.bfloat16:
            value = (bfloat_bits(value) >> 16).convert("trunc", I16)
        BUILDER.get().store(value.raw, self.raw, align=1)

    def rounded(self, value: Value) -> Value:
        """What storing and loading `value` would give."""
        return bfloat_bits(value).convert("bitcast", F32) if self.dtype == torch.bfloat16 else value

    def prefetch(self) -> None:
        call("llvm.prefetch.p0", VOID, self, I32(0), I32(3), I32(1))


def longs(*addresses: Value) -> list[Pointer]:
    return [Pointer.at(address, torch.int64) for address in addresses]


def _stack(kind: Any, count: int = 1) -> Any:
    """Stack memory. In the entry block, LLVM keeps it in registers where it can."""
    entry = ir.IRBuilder()
    entry.position_at_start(BUILDER.get().function.entry_basic_block)
    slot = entry.alloca(kind, count)
    slot.align, slot.type = 64, PTR
    return slot


def scratch(dtype: torch.dtype, count: int) -> Pointer:
    return Pointer(_stack(_ELEMENTS[dtype], count), dtype)


class Variable:
    """A value that changes across the turns of a `loop`."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.raw.type, _stack(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        BUILDER.get().store(value.raw, self._slot)


def zeros() -> Value:
    return constant(0.0).broadcast()


def when(condition: Value) -> Any:
    return BUILDER.get().if_then(condition.raw)


def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """A run-time `range`. It yields once, and the body of the `for` becomes the loop's body."""
    builder = BUILDER.get()
    index = Variable(constant(0) + start)
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index.value < stop).raw, body, done)
    builder.position_at_end(body)
    yield index.value
    index.value += step
    builder.branch(test)
    builder.position_at_end(done)
