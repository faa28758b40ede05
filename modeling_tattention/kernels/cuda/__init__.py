"""Triton forms of the hot operations, for CUDA. Each has the functions of a CPU kernel, and two for `check.py`:

- `variant(*arguments)`: the sizes and settings that its programs are compiled for. Batch and length are never among
  them.
- `sample(*arguments)`: small arguments of the same variant, and a mask of the results that mean something, or None.

All arithmetic is in fp32. No program reads what another of its launch writes, and only integers are added atomically,
so results do not depend on the order in which programs run.

They keep to what Triton 3.6 compiles, which comes with torch 2.11. It fails on some masked loads through indices of one
axis that are later spread over a tile, so a tile's indices have both axes from the start.
"""
