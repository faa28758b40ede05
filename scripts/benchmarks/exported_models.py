"""Exported models against transformers' `generate()` and against llama.cpp, at batch 1 on the same threads.

    python scripts/benchmarks/exported_models.py [generation] [llama_cpp] [translation] [start] [--json FILE]

Weights are random, and decoding is greedy. generation: 128 tokens after 128, with the `dot_product` control, which is
the peer's architecture on our runtime. llama_cpp: the same work by `llama-bench`, which picks no tokens, with whichever
of its two attentions is quicker. It needs `pip install gguf`, and a llama.cpp built for this processor: conda-forge's
has no AVX. Q8_0 needs whole blocks of 32, so there an MLP of 688 becomes 704. translation: 4 beams, 20 tokens from 20.
start: `tattention generate`, until its first word. Models are kept in --folder; --prepare only makes them.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import modeling_tattention  # noqa: F401  isort: skip  (before torch, which reads its setting for idle threads)
import numpy as np
import onnxruntime
import torch
from measure import Row, add_parts, compare, interleaved_times, report, seconds
from model_vs_llama import PROMPT, models, our_model, random_ids
from seq2seq_vs_marian import BEAMS, build_models
from seq2seq_vs_marian import beam_search as search_in_transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from modeling_tattention.tasks.export.export import export_model
from tattention_runtime import ExportedModel
from tattention_runtime.exported.decoding import beam_search
from tattention_runtime.generation.continuation import Continuation
from tattention_runtime.generation.sampling import Sampler

NEW, SENTENCE, BLOCK = 128, 20, 32
CPU = torch.device("cpu")


def exported(args: argparse.Namespace, name: str, build: Callable[[], Any], int8: bool = False) -> Path:
    checkpoint, folder = args.folder / name, args.folder / f"{name}-{'int8' if int8 else 'fp32'}"
    if not checkpoint.exists():
        (model := build()).save_pretrained(checkpoint)
        tokens = ["<end>", *pre_tokenizers.ByteLevel.alphabet()]
        tokens += [f"Ġ{number}" for number in range(len(tokens), model.config.vocab_size)]
        tokenizer = Tokenizer(BPE({token: number for number, token in enumerate(tokens)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        TokenizersBackend(tokenizer_object=tokenizer, eos_token=tokens[0]).save_pretrained(checkpoint)
    if not folder.exists():
        export_model(str(checkpoint), str(folder), int8)
    return folder


def language_folder(args: argparse.Namespace, preset: str, int8: bool = False, mixers: str = "t_attention") -> Path:
    return exported(args, f"{preset}-{mixers}", partial(our_model, args, preset, mixers=mixers), int8)


def generating(folder: Path) -> Callable[[], object]:
    """Does what `ExportedModel.stream` does after it has encoded the prompt, except that no token ends the text."""
    model = ExportedModel(folder, torch.get_num_threads())
    graph, choose = model._graphs["model"], Sampler(0, 0, 1, None)

    def call() -> str:
        ids = np.random.randint(graph.outputs["logits"]["shape"][-1], size=PROMPT).tolist()
        return "".join(Continuation(model._tokenizer, [], ids, PROMPT + NEW, NEW, ()).pieces(model._reader, choose))

    return call


def row(work: str, peer: str, ours: list[float], theirs: list[float]) -> Row:
    return {"work": work, "peer": peer, "compiled": False, "length": None} | compare(ours, theirs)


def generation(args: argparse.Namespace) -> Iterator[Row]:
    def generate(model: Any) -> None:
        ids = random_ids(model, 1, PROMPT)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, do_sample=False)

    ours, llama = (model.eval() for model in models(args, "paper").values())
    calls: dict[str, Any] = {
        "`paper`, exported": generating(language_folder(args, "paper")),
        "`paper`, the `dot_product` control, exported": generating(
            language_folder(args, "paper", mixers="dot_product")
        ),
        "`paper`, not exported": partial(generate, ours),
    }
    if not args.prepare:
        times = interleaved_times(calls | {"peer": partial(generate, llama)}, CPU, args.rounds, 0.3)
        yield from (row(work, "Llama's `generate()`", times[work], times["peer"]) for work in calls)


def gguf_file(args: argparse.Namespace, preset: str, kind: str) -> Path:
    """The Llama of the preset's sizes, with a tied embedding."""
    if (path := args.folder / f"{preset}-{kind}.gguf").exists():
        return path
    import gguf

    config = json.loads((args.folder / f"{preset}-t_attention" / "config.json").read_text())
    width, wide, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    wide += -wide % BLOCK * (kind == "Q8_0")
    writer, stored = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    sizes = {"context_length": 2048, "embedding_length": width, "feed_forward_length": wide, "block_count": layers}
    sizes |= {"head_count": config["num_attention_heads"], "vocab_size": config["vocab_size"]}
    for name, value in (sizes | {"layer_norm_rms_eps": 1e-6, "tokenizer_model": "none"}).items():
        getattr(writer, f"add_{name}")(value)
    block = {f"attn_{role}": (width, width) for role in ("q", "k", "v", "output")}
    block |= {"ffn_gate": (wide, width), "ffn_up": (wide, width), "ffn_down": (width, wide)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    for name, shape in (shapes | {"token_embd": (config["vocab_size"], width)}).items():
        writer.add_tensor(f"{name}.weight", gguf.quantize(0.02 * torch.randn(shape).numpy(), stored), raw_dtype=stored)
    for name in ["output", *(f"blk.{layer}.{part}" for layer in range(layers) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def llama_seconds(args: argparse.Namespace, path: Path, flash: int, repeats: int) -> float:
    """As it reports them, without loading and warming up."""
    flags = {
        "m": path,
        "p": 0,
        "n": 0,
        "pg": f"{PROMPT},{NEW}",
        "t": torch.get_num_threads(),
        "fa": flash,
        "r": repeats,
    }
    command = [args.llama_bench, "-o", "json", *(str(x) for name, value in flags.items() for x in (f"-{name}", value))]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["avg_ns"] / 1e9


def llama_cpp(args: argparse.Namespace) -> Iterator[Row]:
    for preset in args.presets:
        rounds, repeats = (args.rounds, 3) if preset == "paper" else (max(2, args.rounds // 3), 1)
        for int8, kind in ((False, "F32"), (True, "Q8_0")):
            mixers = {"": "t_attention"} | ({", the `dot_product` control": "dot_product"} if preset == "paper" else {})
            folders = {name: language_folder(args, preset, int8, mixer) for name, mixer in mixers.items()}
            peer = partial(llama_seconds, args, gguf_file(args, preset, kind), repeats=repeats)
            if args.prepare:
                continue
            calls, flash = {name: generating(folder) for name, folder in folders.items()}, min((0, 1), key=peer)
            for call in calls.values():
                call()
            *ours, theirs = zip(
                *([*(seconds(call, CPU, repeats) for call in calls.values()), peer(flash)] for _ in range(rounds)),
                strict=True,
            )
            for name, times in zip(calls, ours, strict=True):
                work = f"`{preset}`{name}, exported, {'int8' if int8 else 'fp32'}"
                yield row(work, f"llama.cpp, {kind}", list(times), list(theirs))


def translation(args: argparse.Namespace) -> Iterator[Row]:
    ours, marian = build_models("wiener-tiny", argparse.Namespace(**vars(args), similarity="wiener")).values()
    model = ExportedModel(exported(args, "wiener-tiny", lambda: ours), torch.get_num_threads())
    graphs = model._graphs["encoder"], model._graphs["decoder"]
    settings: dict[str, Any] = model.description | {"stop_ids": []}
    search = partial(beam_search, *graphs, random_ids(ours, 1, SENTENCE)[0].tolist(), SENTENCE, BEAMS, settings)
    if not args.prepare:
        calls: dict[str, Any] = {"ours": search, "peer": search_in_transformers(marian, 1, SENTENCE)}
        times = interleaved_times(calls, CPU, args.rounds, 0.3)
        yield row("`wiener-tiny`, exported, beam search", "Marian's `generate()`", times["ours"], times["peer"])


def seconds_to_first_word(folder: Path) -> float:
    """Without a prompt, so that the first byte printed is the model's."""
    command = [str(Path(sys.executable).with_name("tattention")), "generate", str(folder), "--seed", "0"]
    threads, begin = {"OMP_NUM_THREADS": str(torch.get_num_threads())}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | threads) as process:
        if not (process.stdout and process.stdout.read(1)):
            raise SystemExit("tattention generate printed nothing")
        elapsed = time.perf_counter() - begin
        process.kill()
    return elapsed


def start(args: argparse.Namespace) -> Iterator[Row]:
    for preset in args.presets:
        folders = {"fp32": language_folder(args, preset), "int8": language_folder(args, preset, int8=True)}
        if not args.prepare:
            theirs = [seconds_to_first_word(args.folder / f"{preset}-t_attention") for _ in range(2)]
            for name, folder in folders.items():
                ours = [seconds_to_first_word(folder) for _ in theirs]
                yield row(f"`{preset}`, exported, {name}, start to first word", "its checkpoint", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--presets", nargs="+", choices=["paper", "base"], default=["paper", "base"])
    parser.add_argument("--folder", type=Path, default=Path("runs/exported"), help="keeps the models")
    parser.add_argument("--prepare", action="store_true", help="only make the models")
    parser.add_argument("--llama-bench", type=Path, default=Path("llama-bench"), help="the program")
    parser.add_argument("--rounds", type=int, default=9, help="a third as many for base")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.set_defaults(device="cpu", dtype="float32")
    rows_of = add_parts(parser, {part.__name__: part for part in (generation, llama_cpp, translation, start)})
    args = parser.parse_args()
    torch.manual_seed(0)
    report(rows_of(args), args, onnxruntime=onnxruntime.__version__)


if __name__ == "__main__":
    main()
