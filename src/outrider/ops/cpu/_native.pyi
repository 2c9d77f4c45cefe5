"""csrc/module.cpp, which checks each op's arguments itself."""

from collections.abc import Callable

TILE: int

def instruction_sets() -> list[str]: ...
def trial(instruction_set: str, trusted: str) -> float: ...

class Matrix:
    outputs: int
    inputs: int
    def __init__(self, *arrays_then_layout: object) -> None: ...

class KVStorage:
    def __init__(self, tiles: object, format: str, head_size: int) -> None: ...

class Stack:
    def __init__(self, matrices: list[Matrix]) -> None: ...

class RowStorage:
    def __init__(self, rows: object, format: str, *layout: object) -> None: ...

class Program:
    def __getattr__(self, op: str) -> Callable[..., None]:
        """Each op is a method that appends it."""

class Executor:
    def __init__(self, threads: int, instruction_set: str, nodes: list[list[int]]) -> None: ...
    def run(self, program: Program) -> None: ...
