"""Compiled forms of the hot operations, each one pass over memory. They do not travel in checkpoints.

The file for an operation that is marked `@has_kernel("name")` is `name.py` for a CPU, and `cuda/name.py`, if there is
one, for a GPU. Given the plain form's arguments, it has:

- `takes(*arguments)`: whether the kernel computes this case. Loops check no bounds, so it must check every shape.
- `forward(*arguments)`: the result, a tensor or a tuple of them, and a tuple of tensors to keep for `backward`.
- `backward(upstream, kept, *arguments)`, if there is one: the gradients of the leading arguments.
"""
