"""Has llvm-mca judge a product's inner loop for each instruction, on processors that have it.

That is a model of one core with all data in its first cache, and no measurement.
"""

from __future__ import annotations

import argparse
import re
import subprocess

import llvmlite.binding as llvm

from wholestep.ir.types import FLOAT32
from wholestep.lowering.cpu.emit.builder import Module
from wholestep.lowering.cpu.emit.elementwise import register_type
from wholestep.lowering.cpu.machine import Machine
from wholestep.lowering.cpu.products.blocking import TILE_ROWS, panel_width
from wholestep.lowering.cpu.products.multipliers import TABLE, Multiplier
from wholestep.lowering.cpu.products.tiles import Tile

PROCESSORS = {
    "avx512bf16": ("znver4", "sapphirerapids"),
    "avx512vnni": ("znver4", "icelake-server", "sapphirerapids"),
    "avxvnni": ("alderlake",),
    "avx512bw": ("skylake-avx512",),
    "avx2": ("znver3", "skylake"),
    "bf16": ("neoverse-v1", "neoverse-v2"),
    "dotprod": ("neoverse-n1", "neoverse-v2"),
}
_DEPTH, _ITERATIONS = 256, 200


def terms_per_cycle(multiplier: Multiplier, width: int, processor: str, command: str) -> float:
    is_x86 = not processor.startswith("neoverse")
    machine = Machine(width, 16 if is_x86 and width < 64 else 32, 1)
    lanes, panel = machine.lanes(FLOAT32), panel_width(machine, FLOAT32)
    layout = TILE_ROWS, _DEPTH, panel // lanes, lanes, ((_DEPTH, 1, panel),), panel
    tile = Tile(register_type(multiplier.total), *layout, multiplier=multiplier)
    tile = tile if multiplier.unrolls else tile._replace(unroll=1)
    module = Module(width)
    a, b, c, accumulate = module.function("caller", ["ptr", "ptr", "ptr", "i1"]).parameters
    tile.call([a], b, c, accumulate)
    triple = f"{'x86_64' if is_x86 else 'aarch64'}-unknown-linux-gnu"
    target = llvm.Target.from_triple(triple).create_target_machine(processor)
    assembly = target.emit_assembly(llvm.parse_assembly(str(module)))
    loops = re.finditer(r"^(\.LBB\w+):.*?\1\n", assembly, re.DOTALL | re.MULTILINE)
    judged = subprocess.run(
        [command, f"-mtriple={triple}", f"-mcpu={processor}", f"-iterations={_ITERATIONS}"],
        input=next(loops)[0],
        capture_output=True,
        text=True,
        check=True,
    )
    cycles = int(re.findall(r"Total Cycles:\s+(\d+)", judged.stdout)[0]) / _ITERATIONS
    return TILE_ROWS * panel * multiplier.terms * tile.unroll / cycles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="the command, of LLVM 18 or later")
    command = parser.parse_args().mca
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    print("| instruction | processor | terms a cycle | in float32 |\n| --- | --- | ---: | ---: |")
    for multiplier in TABLE:
        for processor in PROCESSORS.get(multiplier.feature, ()):
            own, plain = (
                terms_per_cycle(x, multiplier.vector_bytes, processor, command)
                for x in (multiplier, Multiplier.plain(FLOAT32))
            )
            name = f"`{multiplier.instruction}`, {8 * multiplier.vector_bytes} bits"
            print(f"| {name} | {processor} | {own:.0f} | {plain:.0f} |")


if __name__ == "__main__":
    main()
