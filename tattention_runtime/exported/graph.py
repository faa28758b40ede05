"""One ONNX graph on ONNX Runtime, and a stream of tokens through it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tattention_runtime.errors import InputError, one_line

from .folder import damaged

NEXT = "next_"  # before the name of a state, as an output
LONGEST_PIECE = 512  # tokens in one call, which bounds attention's scores
FATAL_ONLY = 4  # an error is raised as well


class Graph:
    def __init__(self, folder: Path, description: dict[str, Any], threads: int | None = None) -> None:
        import onnxruntime  # here, so that no other command waits for it

        options, wanted = onnxruntime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = threads or (int(wanted) if wanted.isdecimal() else 0)
        options.log_severity_level = FATAL_ONLY
        path = folder / description["file"]
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no finer type
            raise InputError(f"{path}: ONNX Runtime cannot load it ({one_line(error)})") from error
        self.inputs, self.outputs, self.state = (description[part] for part in ("inputs", "outputs", "state"))
        self.names = [*self.outputs, *(entry["output"] for entry in self.state.values())]
        described = {name: entry["shape"] for name, entry in (self.inputs | self.state).items()}, set(self.names)
        inputs, outputs = self.session.get_inputs(), self.session.get_outputs()
        if described != ({value.name: value.shape for value in inputs}, {value.name for value in outputs}):
            raise damaged(path, "its inputs and outputs are not those described")
        self.first_state()  # This fails now if a type is unknown.

    def first_state(self, batch: int = 1, past: int = 0) -> dict[str, np.ndarray]:
        sizes = {"batch": batch, "past": past}
        return {
            name: np.zeros([sizes.get(size, size) for size in entry["shape"]], entry["type"])
            for name, entry in self.state.items()
        }

    def run(
        self, state: dict[str, np.ndarray], **inputs: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns the outputs and the next state."""
        results = iter(self.session.run(self.names, inputs | state))
        return {name: next(results) for name in self.outputs}, {name: next(results) for name in self.state}


class TokenStream:
    """One row of up to `capacity` tokens. Its state stays with the runtime, which writes keys and values in place.

    Any other state of a fixed size has two buffers, which take turns as input and output. The stream starts
    from a copy of `state`, which has seen `length` tokens.
    """

    def __init__(
        self, graph: Graph, capacity: int, state: dict[str, np.ndarray] | None = None, length: int = 0
    ) -> None:
        from onnxruntime import OrtValue

        self.graph, self.capacity, self.length = graph, capacity, length
        self.position, self.num_logits = np.array(length, np.int64), np.ones((), np.int64)
        self.bindings = [graph.session.io_binding() for _ in range(2)]
        self.growing = [
            name for name, entry in graph.state.items() if "past" in entry["shape"] and not entry["in_place"]
        ]
        has_room = any(entry["in_place"] for entry in graph.state.values())
        self.buffers = graph.first_state(past=capacity * has_room), graph.first_state()  # the runtime borrows them
        for name, values in (state or {}).items():
            if name in self.growing:
                self.buffers[1][name] = values
            else:
                self.buffers[0][name][tuple(map(slice, values.shape))] = values
        self.token, self.logits = np.zeros((1, 1), np.int64), np.zeros(graph.outputs["logits"]["shape"][-1], np.float32)
        self.logits_shape = [size if isinstance(size, int) else 1 for size in graph.outputs["logits"]["shape"]]
        self.wrap = wrap = OrtValue.ortvalue_from_numpy
        for turn, binding in enumerate(self.bindings):
            self._bind(binding, self.token, self.logits.reshape(self.logits_shape))
            for name in graph.inputs.keys() - {"input_ids"}:
                binding.bind_ortvalue_input(name, wrap(getattr(self, name)))
            for name in self.growing:
                binding.bind_ortvalue_input(name, wrap(self.buffers[1][name]))
                binding.bind_output(graph.state[name]["output"])
            for name in graph.state.keys() - self.growing:
                source, target = (0, 0) if graph.state[name]["in_place"] else (turn, 1 - turn)
                binding.bind_ortvalue_input(name, wrap(self.buffers[source][name]))
                binding.bind_ortvalue_output(graph.state[name]["output"], wrap(self.buffers[target][name]))

    def feed(self, ids: Sequence[int] | np.ndarray, every_token: bool = False) -> np.ndarray:
        """Returns the logits after the last of `ids`, or [tokens, vocabulary] after each."""
        pieces = []
        for start in range(0, len(ids), LONGEST_PIECE):
            tokens, binding = np.array([ids[start : start + LONGEST_PIECE]], np.int64), self.bindings[0]
            self.num_logits[()] = rows = tokens.size if every_token else 1
            pieces.append(logits := np.empty((rows, len(self.logits)), np.float32))
            self._bind(binding, tokens, logits[None] if every_token else logits.reshape(self.logits_shape))
            self._run(tokens.size)
            self._bind(binding, self.token, self.logits.reshape(self.logits_shape))
        self.num_logits[()] = 1
        return np.concatenate(pieces) if every_token else pieces[-1][0]

    def step(self, token: int) -> np.ndarray:
        """Feeds one token without binding anything anew. The next step overwrites the result."""
        self.token[0, 0] = token
        self._run(1)
        return self.logits

    def _bind(self, binding: Any, tokens: np.ndarray, logits: np.ndarray) -> None:
        binding.bind_ortvalue_input("input_ids", self.wrap(tokens))
        binding.bind_ortvalue_output("logits", self.wrap(logits))

    def _run(self, count: int) -> None:
        if (length := self.length + count) > self.capacity:
            raise ValueError(f"a stream with room for {self.capacity} tokens was given {length}")
        binding, following = self.bindings
        self.graph.session.run_with_iobinding(binding)
        if self.growing:
            for name, grown in zip(self.growing, binding.get_outputs()[1:], strict=False):
                following.bind_ortvalue_input(name, grown)
                binding.bind_output(self.graph.state[name]["output"])  # or the next would have to be of this size
        self.position[()] = self.length = length
        self.bindings = [following, binding]
