"""Emits LLVM IR from Python operators and `with` blocks. Most `Value` methods are named after an opcode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
Operand: TypeAlias = "Value | float"

I1 = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
POINTER = ir.PointerType()
VOID = ir.VoidType()
VectorType = ir.VectorType


def _get_bit_width(scalar_type: Type) -> int:
    return {"half": 16, "float": 32}.get(str(scalar_type)) or int(scalar_type.width)


def _to_ir_value(operand: Operand) -> Any:
    """A Python number becomes an int64 constant."""
    return operand.ir_value if isinstance(operand, Value) else I64(operand)


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, vector or byte pointer. Integer comparisons are signed, and `>>` is a logical shift."""

    builder: "FunctionBuilder"
    ir_value: Any

    @property
    def type(self) -> Type:
        return self.ir_value.type

    @property
    def is_float32(self) -> bool:
        element_type = self.type.element if isinstance(self.type, VectorType) else self.type
        return bool(element_type == F32)

    def _coerce_operand(self, operand: Operand) -> Any:
        """A Python number becomes a constant of this value's type."""
        if not isinstance(operand, Value):
            operand = self.builder.make_constant(self.type, operand)
        return operand.ir_value

    def _emit_binary(self, opcode: str, other: Operand) -> "Value":
        prefix = "f" if self.is_float32 else ""
        return self.builder.emit_instruction(prefix + opcode, self.ir_value, self._coerce_operand(other))

    def __add__(self, other: Operand) -> "Value":
        if self.type.is_pointer:
            return self.builder.emit_instruction("gep", self.ir_value, [_to_ir_value(other)], source_etype=I8)
        return self._emit_binary("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._emit_binary("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._emit_binary("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._emit_binary("div", other)

    def __floordiv__(self, other: Operand) -> "Value":
        return self._emit_binary("udiv", other)

    def __and__(self, other: Operand) -> "Value":
        return self._emit_binary("and_", other)

    def __or__(self, other: Operand) -> "Value":
        return self._emit_binary("or_", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._emit_binary("xor", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._emit_binary("shl", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._emit_binary("lshr", other)

    def shift_right_signed(self, bit_count: int) -> "Value":
        return self._emit_binary("ashr", bit_count)

    def _emit_comparison(self, predicate: str, other: Operand) -> "Value":
        """False where either operand is NaN."""
        opcode = "fcmp_ordered" if self.is_float32 else "icmp_signed"
        return self.builder.emit_instruction(opcode, predicate, self.ir_value, self._coerce_operand(other))

    def __lt__(self, other: Operand) -> "Value":
        return self._emit_comparison("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._emit_comparison(">", other)

    def is_equal(self, other: Operand) -> "Value":
        return self._emit_comparison("==", other)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        """Choose by this condition. If both operands are Python numbers, the result is int64."""
        values = [operand for operand in (if_true, if_false) if isinstance(operand, Value)]
        prototype = values[0] if values else self.builder.make_constant(I64, 0)
        return self.builder.emit_instruction(
            "select", self.ir_value, prototype._coerce_operand(if_true), prototype._coerce_operand(if_false)
        )

    def clamp_max(self, limit: Operand) -> "Value":
        return (self > limit).select(limit, self)

    def clamp_min(self, limit: Operand) -> "Value":
        return (self < limit).select(limit, self)

    def ceil_div(self, divisor: Operand) -> "Value":
        return (self + divisor - 1) // divisor

    def convert_lanes(self, opcode: str, element_type: Type) -> "Value":
        """`opcode` is zext, sext, trunc, fpext, fptrunc, sitofp or fptosi."""
        return self.builder.emit_instruction(opcode, self.ir_value, VectorType(element_type, self.type.count))

    def bitcast(self, element_type: Type) -> "Value":
        """The same bits as a vector of `element_type`."""
        lane_count = self.type.count * _get_bit_width(self.type.element) // _get_bit_width(element_type)
        return self.builder.emit_instruction("bitcast", self.ir_value, VectorType(element_type, lane_count))

    def shuffle_lanes(self, lane_indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """`lane_indices` index the concatenation of this vector and `other`."""
        mask = self.builder.make_constant(VectorType(I32, len(lane_indices)), list(lane_indices))
        return self.builder.emit_instruction(
            "shuffle_vector", self.ir_value, (other or self).ir_value, mask.ir_value
        )

    def extract_element(self, lane_index: "Value") -> "Value":
        return self.builder.emit_instruction("extract_element", self.ir_value, lane_index.ir_value)

    def insert_element(self, element: "Value", lane_index: "Value") -> "Value":
        return self.builder.emit_instruction(
            "insert_element", self.ir_value, element.ir_value, lane_index.ir_value
        )

    def splat(self, lane_count: int) -> "Value":
        zeros = Value(self.builder, ir.Constant(VectorType(self.type, lane_count), None))
        return zeros.insert_element(self, self.builder.make_constant(I32, 0)).shuffle_lanes([0] * lane_count)

    def load(self, value_type: Type) -> "Value":
        return self.builder.emit_instruction("load", self.ir_value, typ=value_type, align=1)

    def store(self, value: "Value") -> None:
        self.builder.ir_builder.store(value.ir_value, self.ir_value, align=1)


class Variable:
    """A value that a loop or a branch reassigns. LLVM promotes its stack slot to a register."""

    def __init__(self, initial_value: Value) -> None:
        self._type = initial_value.type
        self._address = initial_value.builder.allocate_stack(self._type)
        self.store(initial_value)

    def load(self) -> Value:
        return self._address.load(self._type)

    def store(self, value: Value) -> None:
        self._address.store(value)


class FunctionBuilder:
    """Emits the body of one void function."""

    def __init__(self, module: Any, name: str, parameter_types: Sequence[Type]) -> None:
        self.function = ir.Function(module, ir.FunctionType(VOID, parameter_types), name)
        self.function.attributes.add("noinline")
        self.ir_builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.function.args]

    def emit_instruction(self, opcode: str, *arguments: Any, **options: Any) -> Value:
        return Value(self, getattr(self.ir_builder, opcode)(*arguments, **options))

    def emit_return(self) -> None:
        self.ir_builder.ret_void()

    def make_constant(self, value_type: Type, value: float | Sequence[float]) -> Value:
        """A scalar `value` is broadcast to a vector type."""
        if isinstance(value_type, VectorType) and not isinstance(value, Sequence):
            value = [value] * value_type.count
        return Value(self, ir.Constant(value_type, value))

    def allocate_stack(self, value_type: Type, element_count: int = 1) -> Value:
        with self.ir_builder.goto_entry_block():
            address = self.ir_builder.alloca(value_type, element_count)
        address.type = POINTER
        return Value(self, address)

    def call_intrinsic(self, name: str, result_type: Type, *arguments: Operand) -> Value:
        ir_arguments = [_to_ir_value(argument) for argument in arguments]
        module = self.function.module
        if name not in module.globals:
            signature = ir.FunctionType(result_type, [argument.type for argument in ir_arguments])
            ir.Function(module, signature, name)
        return self.emit_instruction("call", module.globals[name], ir_arguments)

    def call_function(self, callee: "FunctionBuilder | Value", *arguments: Operand) -> None:
        """`callee` is a function of this module, or the int64 address of a function."""
        ir_arguments = [_to_ir_value(argument) for argument in arguments]
        if isinstance(callee, FunctionBuilder):
            function = callee.function
        else:
            signature = ir.FunctionType(VOID, [argument.type for argument in ir_arguments])
            function = self.ir_builder.inttoptr(callee.ir_value, signature.as_pointer())
        self.ir_builder.call(function, ir_arguments)

    @contextmanager
    def emit_loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`; yields `index`."""
        counter = Variable(Value(self, _to_ir_value(start)))
        condition_block = self.function.append_basic_block()
        body_block = self.function.append_basic_block()
        exit_block = self.function.append_basic_block()
        self.ir_builder.branch(condition_block)
        self.ir_builder.position_at_end(condition_block)
        index = counter.load()
        self.ir_builder.cbranch((index < stop).ir_value, body_block, exit_block)
        self.ir_builder.position_at_end(body_block)
        yield index
        counter.store(index + step)
        self.ir_builder.branch(condition_block)
        self.ir_builder.position_at_end(exit_block)

    def emit_if(self, condition: Value, likely: bool | None = None) -> Any:
        return self.ir_builder.if_then(condition.ir_value, likely)

    def emit_if_else(self, condition: Value) -> Any:
        """Yields the true branch and the false branch, each a context manager."""
        return self.ir_builder.if_else(condition.ir_value)

    def copy_bytes(self, destination: Value, source: Value, byte_count: Operand) -> None:
        is_volatile = self.make_constant(I1, 0)
        self.call_intrinsic("llvm.memcpy.p0.p0.i64", VOID, destination, source, byte_count, is_volatile)

    def clear_bytes(self, destination: Value, byte_count: Operand) -> None:
        zero = self.make_constant(I8, 0)
        is_volatile = self.make_constant(I1, 0)
        self.call_intrinsic("llvm.memset.p0.i64", VOID, destination, zero, byte_count, is_volatile)

    def prefetch_line(self, address: Value, *, cache_level: int) -> None:
        is_write = self.make_constant(I32, 0)
        locality = self.make_constant(I32, 4 - cache_level)
        is_data = self.make_constant(I32, 1)
        self.call_intrinsic("llvm.prefetch.p0", VOID, address, is_write, locality, is_data)

    def pad_block(
        self, source: Value, stride: Operand, shape: tuple[int, int], valid_shape: tuple[Operand, Value]
    ) -> tuple[Value, Value]:
        """Address and stride of a block of `shape` (rows, bytes) that is entirely readable.

        If the array ends inside the block, the result is a zero-padded copy of the `valid_shape` part.
        """
        row_count, row_bytes = shape
        valid_row_count = Value(self, _to_ir_value(valid_shape[0]))
        valid_row_bytes = valid_shape[1]
        source_stride = Value(self, _to_ir_value(stride))
        is_partial = (valid_row_count < row_count) | (valid_row_bytes < row_bytes)
        buffer = self.allocate_stack(I8, row_count * row_bytes)
        with self.emit_if(is_partial, likely=False):
            self.clear_bytes(buffer, row_count * row_bytes)
            with self.emit_loop(0, valid_row_count.clamp_max(row_count)) as row:
                self.copy_bytes(
                    buffer + row * row_bytes,
                    source + row * source_stride,
                    valid_row_bytes.clamp_max(row_bytes),
                )
        return is_partial.select(buffer, source), is_partial.select(row_bytes, source_stride)

    def load_partial_words(self, source: Value, lane_count: int, valid_bytes: Value) -> Value:
        """A vector of `lane_count` int32 words. Bytes beyond `valid_bytes` are not read, and are zero."""
        address, _ = self.pad_block(source, stride=0, shape=(1, 4 * lane_count), valid_shape=(1, valid_bytes))
        return address.load(VectorType(I32, lane_count))
