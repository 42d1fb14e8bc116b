"""Plain LLVM IR for the multipliers that this processor lacks, as their manuals define them."""

import re

from wholestep.lowering.cpu.products.multipliers import TABLE
from wholestep.runtime.backends.cpu.llvm import host_machine

_WIDEN = {"u": "zext", "i": "sext", "V": "zext"}


def _body(multiplier, lanes, parameters):
    """The total, if it is a parameter, plus the product of each term of the two words."""
    terms, total = multiplier.terms, f"<{lanes} x i32>"
    narrow, is_float = f"i{32 // terms}", multiplier.total.kind == "f"
    wide, f = (f"<{lanes} x float>", "f") if is_float else (total, "")
    *given, a, b = (f"%p{n}" for n in range(len(parameters)))
    lines, running = [], given[0] if given else "zeroinitializer"
    for term in range(terms):
        picks = ", ".join(f"i32 {lane * terms + term}" for lane in range(lanes))
        for name, dtype in zip((a, b), multiplier.operands, strict=True):
            x, whole = f"{name}.{term}", f"<{lanes * terms} x {narrow}>"
            lines += [
                f"{x}.all = bitcast {parameters[-1]} {name} to {whole}",
                f"{x}.own = shufflevector {whole} {x}.all, {whole} poison, {total} <{picks}>",
                f"{x}.wide = {_WIDEN[dtype.kind]} <{lanes} x {narrow}> {x}.own to {total}",
                f"{x}.bits = shl {total} {x}.wide, splat (i32 {16 * is_float})",
                f"{x} = bitcast {total} {x}.bits to {wide}",
            ]
        lines += [
            f"%product{term} = {f}mul {wide} {a}.{term}, {b}.{term}",
            f"%sum{term} = {f}add {wide} {running}, %product{term}",
        ]
        running = f"%sum{term}"
    return "\n".join([*lines, f"ret {wide} {running}"])


def expanded(text):
    """The module, with a function of its own in place of each intrinsic that cannot run here."""
    for multiplier in TABLE:
        if multiplier.feature in host_machine().features or multiplier.intrinsic not in text:
            continue
        # LLVM would pass a bfloat through a float, and round it, so they are passed as integers.
        text = text.replace("x bfloat>", "x i16>")
        declared = re.search(rf"declare (<.*?>) @{multiplier.intrinsic}\((.*)\)", text)
        parameters = declared[2].split(", ")
        listed = ", ".join(f"{type} %p{n}" for n, type in enumerate(parameters))
        body = _body(multiplier, multiplier.vector_bytes // 4, parameters)
        defined = f"define {declared[1]} @{multiplier.intrinsic}({listed}) #0 {{\n{body}\n}}"
        name = multiplier.intrinsic
        text = text.replace(declared[0], defined).replace(name, name.removeprefix("llvm."))
    return text
